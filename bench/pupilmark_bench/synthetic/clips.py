"""The benchmark's input frames, read from a video or rendered from a public-domain portrait."""

from itertools import cycle, islice

import cv2
import numpy as np

from pupilmark.arrays import Array, Pixels
from pupilmark.geometry.crop import SIDE_IN_PUPIL_DISTANCES, Crop
from pupilmark.geometry.eye_proportions import IRIS_IN_PUPIL_DISTANCES
from pupilmark.imaging.image_io import read_image
from pupilmark.sources.base import Source
from pupilmark.verification.sample_inputs import PORTRAITS
from pupilmark_bench.synthetic.rendered_reflex import FPS, SyntheticReflex, render_reflex_frames

WIDTH, HEIGHT = 640, 480
FRAME_SECONDS = 1 / 30
SENSOR_NOISE = 4.0
"""The standard deviation in each channel, in gray levels."""
CLIP_FRAMES = 100
_EMPTY_CLIP_FRAMES = 25
_MEASURABLE_IRIS_PX = 28
MEASURABLE_FACE_SIDE_PX = _MEASURABLE_IRIS_PX / IRIS_IN_PUPIL_DISTANCES * SIDE_IN_PUPIL_DISTANCES


def render_portrait_clip(shifts: Array, noise: float = SENSOR_NOISE, portrait: int = 0) -> Array:
    """Return (frames, 480, 640, 3) RGB frames of a face with an interpupillary distance of about 70 px.

    Args:
        shifts: The face's displacement in each frame, as x + iy in pixels.
        noise: The standard deviation of the sensor noise, in gray levels.
        portrait: An index into `PORTRAITS`.
    """
    face = PORTRAITS[portrait].crop
    image, rng = read_image(PORTRAITS[portrait].path), np.random.default_rng(0)
    zoom = abs(face.side) / 185
    frames = np.empty((len(shifts), HEIGHT, WIDTH, 3), np.uint8)
    for frame, shift in zip(frames, shifts.tolist(), strict=True):
        crop = _extract_frame(Crop(face.center - shift * zoom, WIDTH * zoom), image)
        frame[...] = (crop + noise * rng.standard_normal(crop.shape, np.float32)).clip(0, 255).round()
    return frames


def render_swaying_clip(frame_count: int = CLIP_FRAMES) -> Array:
    """Return `frame_count` frames of a head that sways through one full period, so that the clip loops."""
    angle = np.linspace(0, 2 * np.pi, frame_count, endpoint=False)
    return render_portrait_clip(40 * np.sin(angle) + 12j * np.sin(2 * angle))


def read_video_clip(source: Source, *, resize: bool = False) -> Array:
    """Return the first frames of `source` in RGB, forward and then reversed. `resize` makes them 640x480."""
    frames = [to_rgb(frame.get_color_pixels()) for frame in islice(source.read_frames(), CLIP_FRAMES // 2)]
    if resize:
        height, width = frames[0].shape[:2]
        crop = Crop(complex(width - 1, height - 1) / 2, min(width, height * WIDTH / HEIGHT))
        frames = [_extract_frame(crop, frame) for frame in frames]
    return np.stack(list(islice(cycle(frames + frames[::-1]), CLIP_FRAMES)))


def to_rgb(image: Pixels) -> Pixels:
    return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB) if image.ndim == 2 else image


def enlarge_face(clip: Array, face: Crop) -> Array:
    """Return 640x480 frames centered on `face`, scaled so that its irises are large enough to measure pupils."""
    crop = Crop(face.center, WIDTH * abs(face.side) / MEASURABLE_FACE_SIDE_PX)
    return np.stack([_extract_frame(crop, frame) for frame in clip])


def render_measurable_eyes_clip(frame_count: int) -> Array:
    """Return frames of a portrait with rendered irises, sharp enough to measure the pupil of every open eye."""
    frames = list(
        render_reflex_frames(SyntheticReflex(), seconds=(frame_count + 1) // 2 / FPS, iris_px=_MEASURABLE_IRIS_PX)
    )
    top, left = (len(frames[0]) - HEIGHT) // 2, (len(frames[0]) - WIDTH) // 2
    return np.stack([to_rgb(frame[top : top + HEIGHT, left : left + WIDTH]) for frame in frames + frames[::-1]])


def render_empty_clip(clip: Array, face: Crop, pan_px: int) -> Array:
    """Return 1920x1080 frames of `clip` with `face` masked out, new sensor noise and a pan of `pan_px` per frame."""
    frame_count, rng = min(len(clip), _EMPTY_CLIP_FRAMES), np.random.default_rng(0)
    noise = (SENSOR_NOISE * rng.standard_normal((1080 + frame_count, 1920, 3), np.float32)).round().astype(np.int8)
    frames = np.empty((frame_count, 1080, 1920, 3), np.uint8)
    for index, frame in enumerate(frames):
        source = clip[index].copy()
        center = round(face.center.real), round(face.center.imag)
        cv2.circle(source, center, round(0.9 * abs(face.side)), cv2.mean(source), cv2.FILLED)
        scene = cv2.resize(source, (1920 + pan_px * frame_count, 1080))[:, pan_px * index :][:, :1920]
        cv2.add(scene, noise[index : index + 1080], frame, dtype=cv2.CV_8U)
    return frames


def _extract_frame(crop: Crop, image: Pixels) -> Pixels:
    """Return the central 640x480 region of the square `crop`."""
    top = (WIDTH - HEIGHT) // 2
    return crop.extract(image, WIDTH, keep_color=True)[top : top + HEIGHT]
