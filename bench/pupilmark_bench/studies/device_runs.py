"""End-to-end measurements of `pupilmark run`: start-up, memory, video, blinks and a soak test (`make bench-device`)."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import av
import click
import numpy as np

from pupilmark.arrays import Array
from pupilmark.backends import hardware
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import NAMES
from pupilmark.imaging.image_io import write_image
from pupilmark.landmarker import Landmarker
from pupilmark.outputs.video_writer import VideoWriter
from pupilmark.sources.video import VideoFile
from pupilmark_bench.performance.startup import measure_startup, read_memory_mb
from pupilmark_bench.performance.steadiness import BROW_INDICES, NOSE_INDICES, normalize_to_percent
from pupilmark_bench.synthetic.clips import FRAME_SECONDS, render_portrait_clip

_SOAK_WARM_UP_FRAMES = 1000
_BLINK_MARGIN_FRAMES = 3
_MAX_BLINK_FRAMES = 10


@click.command()
@click.argument("video", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--command",
    default=str(Path(sys.executable).with_name("pupilmark")),
    help="The pupilmark executable to measure, such as dist/pupilmark.",
)
@click.option("--repeats", type=click.IntRange(1), default=5, show_default=True, help="Runs behind each median.")
@click.option(
    "--soak-frames", type=click.IntRange(1), default=200_000, show_default=True, help="Length of the soak test."
)
def main(video: Path, command: str, repeats: int, soak_frames: int) -> None:
    """Measure start-up, throughput, blinks and memory growth. VIDEO must show one person who blinks."""
    click.echo(hardware.get_hardware_name())
    with tempfile.TemporaryDirectory() as temporary_directory:
        for section in (
            _report_startup(command, Path(temporary_directory), repeats),
            _report_video(command, video, Path(temporary_directory), repeats),
            _report_soak_test(soak_frames),
        ):
            for line in section:
                click.echo(line)


def _report_startup(command: str, temporary_directory: Path, repeats: int) -> Iterator[str]:
    frames = render_portrait_clip(np.zeros(60))
    write_image(temporary_directory / "vga.jpg", frames[0])
    writer = VideoWriter(temporary_directory / "vga.mp4", frames[0].shape)
    for index, frame in enumerate(frames):
        writer.write(frame, index * FRAME_SECONDS)
    writer.close()
    for name in ("vga.jpg", "vga.mp4"):
        costs = [measure_startup(temporary_directory / name, ["--backend", "cpu"], [command]) for _ in range(repeats)]
        seconds, megabytes = np.median(np.array(costs, float), axis=0)
        yield f"640x480 {name[4:]}: first result after {seconds:.2f} s, peak {megabytes:.0f} MB resident"


def _report_video(command: str, video: Path, temporary_directory: Path, repeats: int) -> Iterator[str]:
    records_path, rounds = temporary_directory / "records.jsonl", []
    for _ in range(repeats):
        start_s = time.perf_counter()
        subprocess.run(
            [command, "run", str(video), "--backend", "cpu", "--out", str(records_path)],
            check=True,
            capture_output=True,
        )
        rounds.append(
            (time.perf_counter() - start_s, _measure_decoding_seconds(video), _measure_inference_seconds(video))
        )
    total, decoding, inference = np.median(rounds, axis=0)
    yield f"{video.name}: command {total:.2f} s, decoding alone {decoding:.2f} s, inference alone {inference:.2f} s"
    yield f"  the command takes {total / max(decoding, inference):.2f} times as long as the slower of the two"

    faces = [json.loads(line)["faces"] for line in records_path.read_text().splitlines()]
    yield f"  a face in {100 * np.mean([bool(frame_faces) for frame_faces in faces]):.2f}% of {len(faces)} frames"
    yield from _report_blinks([frame_faces[0] for frame_faces in faces if frame_faces])


def _measure_decoding_seconds(video: Path) -> float:
    start_s = time.perf_counter()
    with av.open(str(video)) as file:
        file.streams.video[0].codec_context.thread_type = "AUTO"
        for _ in file.decode(video=0):
            pass
    return time.perf_counter() - start_s


def _measure_inference_seconds(video: Path) -> float:
    """Return the total time of the `track` calls on RGB frames, excluding decoding."""
    landmarker, seconds = Landmarker(backend="cpu"), 0.0
    frames = ((frame.get_color_pixels(), frame.time_s or 0.0) for frame in VideoFile(video).read_frames())
    while chunk := list(islice(frames, 200)):
        start_s = time.perf_counter()
        for image, time_s in chunk:
            landmarker.track(image, time_s)
        seconds += time.perf_counter() - start_s
    return seconds


def _report_blinks(faces: list[dict]) -> Iterator[str]:
    """Report how far the nose tip and the brows deviate during blinks, and over equal spans without one."""
    points = normalize_to_percent(
        xy_to_points(np.array([[face["landmarks"][name] for name in NAMES] for face in faces]))
    )
    is_closed = np.array([all(eye["open"] is False for eye in face["eyes"].values()) for face in faces])
    edges = np.flatnonzero(np.diff(is_closed, prepend=False, append=False)).reshape(-1, 2)
    spans = edges + np.array([-_BLINK_MARGIN_FRAMES, _BLINK_MARGIN_FRAMES - 1])
    spans = spans[
        (np.diff(edges)[:, 0] <= _MAX_BLINK_FRAMES) & (spans[:, 0] >= 0) & (spans[:, 1] < len(is_closed) - 30)
    ]
    if not len(spans):
        yield "  no blinks were detected"
        return
    for label, group_points in (("nose tip", points[:, NOSE_INDICES]), ("brows", points[:, BROW_INDICES])):
        yield (
            f"  in {len(spans)} blinks, median deviation of the {label}: "
            f"{_measure_midpoint_deviation(group_points, spans):.2f}% of the interpupillary distance "
            f"({_measure_midpoint_deviation(group_points, spans + 25):.2f}% over the same spans 25 frames later)"
        )


def _measure_midpoint_deviation(points: Array, spans: Array) -> float:
    """Return the median distance of `points` at the middle of each span from the interpolation of its ends."""
    deviations = []
    for first, last in spans:
        middle = (first + last) // 2
        expected = points[first] + (points[last] - points[first]) * (middle - first) / (last - first)
        deviations.append(np.abs(points[middle] - expected).mean())
    return float(np.median(deviations))


def _report_soak_test(frame_count: int) -> Iterator[str]:
    """Report memory growth while two faces are present for 90 frames and absent for 10, repeatedly.

    Every second absence includes a time jump that expires the track ids.
    """
    pair = np.hstack([render_portrait_clip(np.zeros(1), portrait=index)[0, :, 160:480] for index in range(2)])
    empty = np.full_like(pair, 90)
    landmarker, time_s, baseline_mb, id_count = Landmarker(backend="cpu", max_faces=2), 0.0, 0.0, 0
    for index in range(frame_count + _SOAK_WARM_UP_FRAMES):
        if index == _SOAK_WARM_UP_FRAMES:
            baseline_mb = _read_resident_mb()
        time_s += 5 if index % 200 == 195 else FRAME_SECONDS
        id_count = max(
            [id_count, *(face.id + 1 for face in landmarker.track(pair if index % 100 < 90 else empty, time_s))]
        )
    yield f"soak: memory grew {_read_resident_mb() - baseline_mb:.2f} MB over {frame_count} frames and {id_count} faces"


def _read_resident_mb() -> float:
    return read_memory_mb("VmRSS", os.getpid()) or math.nan


if __name__ == "__main__":
    main()
