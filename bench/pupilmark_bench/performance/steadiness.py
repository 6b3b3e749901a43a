"""Jitter and lag, measured together because a temporal filter trades one for the other."""

from collections.abc import Sequence

import msgspec
import numpy as np

from pupilmark.arrays import Array, Points
from pupilmark.geometry.schema import EYE_OUTLINE_INDICES, LANDMARK_INDEX, PUPIL_INDICES
from pupilmark.verification.sample_inputs import PORTRAITS
from pupilmark_bench.baselines.subjects import BenchmarkSubject
from pupilmark_bench.synthetic.clips import render_portrait_clip
from pupilmark_dataset.synthesis.eye_warps import close_eyelid

_WARM_UP_FRAMES = 20
_STILL_FRAMES = 150
STEPS_PX = (3, 10, 30)
_SETTLED_FRACTION = 0.9
NOSE_INDICES = [LANDMARK_INDEX["nose_tip"]]
BROW_INDICES = [index for name, index in LANDMARK_INDEX.items() if "brow" in name]
# For each portrait's clip and each eye: outer, upper, inner and lower point, in pixels. They are constants, so that the
# blink does not change with the model that it tests.
_EYE_OUTLINES = (
    (
        (266.3 + 217.0j, 280.5 + 209.3j, 297.0 + 217.5j, 280.7 + 219.8j),
        (375.9 + 211.3j, 360.9 + 206.0j, 346.0 + 214.8j, 362.2 + 216.4j),
    ),
    (
        (272.4 + 207.9j, 286.7 + 203.6j, 300.7 + 212.3j, 285.2 + 213.5j),
        (371.0 + 213.0j, 356.8 + 207.1j, 341.5 + 214.8j, 357.4 + 216.9j),
    ),
)


class Steadiness(msgspec.Struct):
    subject: str = msgspec.field(name="contender")
    jitter_percent: float
    """RMS distance of a landmark from its mean on a static, noisy face, in % of the interpupillary distance."""
    frame_to_frame_percent: float
    """RMS displacement between consecutive frames of the same clips."""
    lag_frames: int
    """Frames until the landmarks cover 90% of a step displacement: the maximum over `STEPS_PX`."""
    nose_in_blink_percent: float
    """The landmark's displacement when the eyelids of a static portrait are warped closed."""
    brows_in_blink_percent: float


def measure_steadiness(subjects: Sequence[BenchmarkSubject], blink_clips: list[Array]) -> list[Steadiness]:
    """Return the jitter and lag of each of `subjects`. `blink_clips` comes from `render_blink_clips`."""

    def run_subjects(clip: Array) -> list[Points]:
        return [subject.run_frames(clip, restart=True).points for subject in subjects]

    portraits = range(len(PORTRAITS))
    still_runs = [
        run_subjects(render_portrait_clip(np.zeros(_WARM_UP_FRAMES + _STILL_FRAMES), portrait=portrait_index))
        for portrait_index in portraits
    ]
    step_runs = [
        run_subjects(render_portrait_clip(np.repeat([0, step], _WARM_UP_FRAMES), portrait=portrait_index))
        for portrait_index in portraits
        for step in STEPS_PX
    ]
    blink_runs, results = [run_subjects(clip) for clip in blink_clips], []
    for index, subject in enumerate(subjects):
        still = np.array([normalize_to_percent(points[index][_WARM_UP_FRAMES:]) for points in still_runs])
        jitter = _compute_rms(still - still.mean(axis=1, keepdims=True)), _compute_rms(np.diff(still, axis=1))
        lag = max(count_lag_frames(points[index], _WARM_UP_FRAMES) for points in step_runs)
        blink = np.array([normalize_to_percent(points[index]) for points in blink_runs])
        displacements = np.abs(blink[:, -1] - blink[:, _WARM_UP_FRAMES - 1]).mean(axis=0)
        results.append(
            Steadiness(
                subject.name,
                *jitter,
                lag,
                float(displacements[NOSE_INDICES].mean()),
                float(displacements[BROW_INDICES].mean()),
            )
        )
    return results


def render_blink_clips() -> list[Array]:
    """Return a static clip of each portrait, whose eyelids close over three frames and stay closed for two more."""
    clips = []
    for portrait in range(len(PORTRAITS)):
        clip = render_portrait_clip(np.zeros(_WARM_UP_FRAMES + 5), noise=0, portrait=portrait)
        points = np.zeros(len(LANDMARK_INDEX), complex)
        points[np.array(EYE_OUTLINE_INDICES)] = _EYE_OUTLINES[portrait]
        for frame, fraction in zip(clip[_WARM_UP_FRAMES:], (0.3, 0.7, 1, 1, 1), strict=True):
            for side in range(2):
                close_eyelid(frame, points.copy(), side, fraction)
        clips.append(clip)
    return clips


def normalize_to_percent(points: Points) -> Points:
    """Scale (frames, 17) `points` so that the median interpupillary distance is 100."""
    return 100 * points / np.median(np.abs(np.subtract(*points[:, PUPIL_INDICES].T)))


def count_lag_frames(points: Points, step_index: int) -> int:
    """Return the number of frames from `step_index` on in which `points` have covered under 90% of the step."""
    x = points.real.mean(axis=1)
    before, after = x[step_index - 5 : step_index].mean(), x[-5:].mean()
    is_settled = (x[step_index:] - before) / (after - before) >= _SETTLED_FRACTION
    return int(is_settled.argmax()) if is_settled.any() else len(is_settled)


def _compute_rms(displacements: Points) -> float:
    return float(np.sqrt(np.mean(np.abs(displacements) ** 2)))
