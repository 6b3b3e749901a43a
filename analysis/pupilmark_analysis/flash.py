"""Find stimuli as sudden increases in the brightness of a recording's video."""

from pathlib import Path

import cv2
import numpy as np

from pupilmark.arrays import Array
from pupilmark.errors import PupilmarkError
from pupilmark_analysis.records import Recording
from pupilmark_analysis.stimuli import Stimulus

_GRID_SIZE, _SAMPLED_SIDE_PX = 8, 128
# A rolling shutter, or a light that comes on during an exposure, spreads a step over two frames.
_STEP_FRAMES = 2
# A flash raises the mean by this many gray levels and this many median steps, or one tile by `_MIN_TILE_STEP`.
_MIN_STEP, _MIN_STEP_IN_MEDIANS, _MIN_TILE_STEP = 3.0, 10, 40.0
# Motion darkens some tiles while it brightens others. A light only brightens.
_MAX_OPPOSITE_FRACTION = 0.1
_REFERENCE_S, _MIN_OFFSET_FRACTION = 2.0, 0.4


def read_flashes(recording: Recording) -> list[Stimulus]:
    """Return the flashes in the video of `recording`. Raises PupilmarkError if that file cannot be read."""
    from pupilmark.sources.video import VideoFile  # FFmpeg is slow to import

    source = Path(recording.source)
    candidates = [source, recording.path.parent / source, recording.path.parent / source.name]
    path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if path is None:
        raise PupilmarkError(
            f"{recording.path}: --flash needs the video file {recording.source}; "
            "put it beside the records, or give the times with --stimulus"
        )
    # The records' times are used, since `run --fps` may have set them.
    frame_numbers, times = (recording.frames[name].to_numpy() for name in ("frame", "time_s"))
    tiles = []
    for frame in VideoFile(path).read_frames():
        stride = max(1, min(frame.pixels.shape[:2]) // _SAMPLED_SIDE_PX)
        pixels = np.atleast_3d(frame.pixels[::stride, ::stride]).mean(axis=2, dtype=np.float32)
        tiles.append(cv2.resize(pixels, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA).ravel())
        if frame.index >= frame_numbers[-1]:
            break
    if len(tiles) <= frame_numbers.max():
        raise PupilmarkError(
            f"{path}: has {len(tiles)} frames, but {recording.path} has frame {frame_numbers.max()}; "
            "expected the video that was recorded"
        )
    is_closed = np.zeros(len(times), bool)
    is_closed[recording.eyes.filter(open=False)["frame_index"].to_numpy()] = True
    return find_flashes(times, np.array(tiles)[frame_numbers], is_closed)


def find_flashes(times: Array, tiles: Array, is_closed: Array) -> list[Stimulus]:
    """Return a stimulus for each flash in the (frames, tiles) gray levels `tiles`, timed by its first lit frame.

    `is_closed` marks the frames with a closed eye: in a close-up, an eyelid brightens the frame too.
    """
    if len(times) <= _STEP_FRAMES:
        return []
    levels = tiles.mean(axis=1)
    changes = tiles - tiles[(np.arange(len(times)) - _STEP_FRAMES).clip(min=0)]
    rises, falls = changes.clip(min=0).mean(axis=1), (-changes).clip(min=0).mean(axis=1)
    typical_change = float(np.median(rises + falls))
    is_large = rises - falls > max(_MIN_STEP, _MIN_STEP_IN_MEDIANS * typical_change)
    # A lamp in the frame lights few tiles, so changes at the noise level are ignored in the others.
    local_changes = np.where(np.abs(changes) > max(_MIN_STEP, _MIN_STEP_IN_MEDIANS * typical_change), changes, 0)
    is_lamp = (local_changes.max(axis=1) > _MIN_TILE_STEP) & (local_changes.min(axis=1) == 0)
    is_rising = (is_large & (falls < _MAX_OPPOSITE_FRACTION * rises)) | is_lamp

    stimuli = []
    onsets = np.flatnonzero(is_rising & ~np.append(False, is_rising[:-1])).tolist()
    for onset, next_onset in zip(onsets, [*onsets[1:], len(times)], strict=False):
        before = max(onset - _STEP_FRAMES, 0)
        peak = onset + int(levels[onset : onset + _STEP_FRAMES + 1].argmax())
        weights = (tiles[peak] - tiles[before]).clip(min=0)
        shift = min(int(np.searchsorted(times, times[onset] - _REFERENCE_S)), before)
        brightness = tiles[shift : max(next_onset, peak + 1)] @ weights  # of the tiles that the step lights
        step = brightness[peak - shift] - brightness[before - shift]
        is_return = brightness[peak - shift] - np.median(brightness[: onset - shift]) < step / 2
        if is_return or is_closed[np.abs(times - times[onset]) <= 0.06].any():
            continue  # the end of a shadow or of black frames, or a blink
        lit = brightness[peak - shift :]
        is_off = lit[(np.arange(len(lit)) - _STEP_FRAMES).clip(min=0)] - lit > _MIN_OFFSET_FRACTION * step
        duration_s = round(float(times[peak + is_off.argmax()] - times[onset]), 6) if is_off.any() else None
        stimuli.append(Stimulus(float(times[onset]), duration_s))
    return stimuli
