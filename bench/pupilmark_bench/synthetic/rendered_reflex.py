"""A synthetic recording: a portrait with rendered eyes, on a moving head, with a known light reflex and a blink."""

import cmath
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from pupilmark.arrays import Array, Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.ellipse import Ellipse
from pupilmark.geometry.eye_proportions import DEFAULT_IRIS_MM, IRIS_IN_PUPIL_DISTANCES
from pupilmark.imaging.image_io import read_image
from pupilmark.verification.sample_inputs import PORTRAITS
from pupilmark_dataset.synthesis.eye_artifacts import add_glints
from pupilmark_dataset.synthesis.eye_renderer import EyeIntensities, render_eyeball
from pupilmark_dataset.synthesis.shading import create_pixel_grid

FPS = 30
_HEAD_CROP_SCALE = 1.9
# In pixels of the portrait. They are constants, so that the recording does not change with the model that it tests.
_FACE_CROP = Crop(224.2007 + 117.5901j, 104.3484 + 5.6587j)
_CANTHUS_MIDPOINTS = np.array([203.8004 + 102.1388j, 246.1135 + 104.4277j])


@dataclass(frozen=True)
class SyntheticReflex:
    baseline_mm: float = 6.0
    amplitude_mm: float = 2.0
    stimulus_s: float = 1.5
    latency_s: float = 0.25
    blink_s: tuple[float, float] = (4.0, 4.2)

    def compute_diameter_mm(self, time_s: Array) -> Array:
        """Return the pupil diameter at `time_s`: a fast constriction and a slow recovery, as two exponentials."""

        def compute_response(seconds: Array) -> Array:
            return np.exp(-seconds / 1.5) - np.exp(-seconds / 0.45)

        elapsed_s = (time_s - self.stimulus_s - self.latency_s).clip(min=0)
        return (
            self.baseline_mm
            - self.amplitude_mm * compute_response(elapsed_s) / compute_response(np.linspace(0, 3, 3001)).max()
        )


def render_reflex_frames(
    reflex: SyntheticReflex, seconds: float = 6, iris_px: float = 48, seed: int = 0
) -> Iterator[Pixels]:
    """Yield `seconds` of grayscale frames at `FPS`, with irises `iris_px` wide and pupils that follow `reflex`.

    The head translates, rolls by up to 6 degrees and changes scale by up to 8%.
    """
    portrait, rng = PORTRAITS[1], np.random.default_rng(seed)
    image = read_image(portrait.path)
    head_crop = _FACE_CROP.transform(factor=_HEAD_CROP_SCALE)
    size = round(iris_px / IRIS_IN_PUPIL_DISTANCES * 2.6 * _HEAD_CROP_SCALE)
    head, midpoints = head_crop.extract(image, size), head_crop.from_image(_CANTHUS_MIDPOINTS, size).tolist()
    intensities = EyeIntensities(skin=0.7, sclera=0.75, iris=rng.uniform(0.25, 0.5), pupil=rng.uniform(0.04, 0.1))
    noise = rng.normal(0, 2, (2 * size, size)).astype(np.int16)

    times = np.arange(round(seconds * FPS)) / FPS
    for time_s, diameter in zip(times.tolist(), reflex.compute_diameter_mm(times).tolist(), strict=True):
        canvas, is_closed = head.copy(), reflex.blink_s[0] <= time_s < reflex.blink_s[1]
        for side, midpoint in enumerate(midpoints):
            eye_center = midpoint - 0.15j * iris_px
            _render_eye_in_place(
                canvas, eye_center, iris_px, diameter / DEFAULT_IRIS_MM, is_closed, intensities, 2 * seed + side
            )
        phase = time_s + seed
        similarity = cmath.rect(1 + 0.08 * np.sin(1.3 * phase), 0.1 * np.sin(1.7 * phase))
        crop = Crop((size - 1) * (0.5 + 0.5j), size).transform(
            complex(0.06 * np.sin(2.1 * phase), 0.03 * np.cos(1.1 * phase)), similarity
        )
        yield cv2.add(crop.extract(canvas, size), noise[(top := rng.integers(size)) : top + size], dtype=cv2.CV_8U)


def _render_eye_in_place(
    head: Pixels,
    eye_center: complex,
    iris_px: float,
    pupil_iris_ratio: float,
    is_closed: bool,
    intensities: EyeIntensities,
    seed: int,
) -> None:
    half_side = round(1.5 * iris_px)
    left, top = round(eye_center.real) - half_side, round(eye_center.imag) - half_side
    patch, grid = (
        head[top : top + 2 * half_side, left : left + 2 * half_side],
        create_pixel_grid(2 * half_side, 2 * half_side),
    )
    center, rng = eye_center - complex(left, top), np.random.default_rng(seed)
    iris = Ellipse(center, iris_px)
    eyeball = add_glints(
        render_eyeball(grid, Ellipse(center, pupil_iris_ratio * iris_px), iris, intensities, rng), iris, rng
    )
    u, v = (grid - center).real / (1.15 * iris_px), (grid - center).imag / iris_px
    alpha = ((0.47 * (1 - u**2) - np.abs(v)) * iris_px / 2).clip(0, 1)
    if is_closed:
        alpha = ((0.7 * (1 - (u / 1.2) ** 2) - np.abs(v)) * 6).clip(0, 1)
        eyeball = patch[-1].mean() / 255 * (1 - 0.7 * np.exp(-(((v - 0.25 * (1 - u**2)) / 0.06) ** 2)))
    patch[...] = (patch * (1 - alpha) + 255 * eyeball * alpha).clip(0, 255)
