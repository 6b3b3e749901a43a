"""Source images for the eye network: close-ups, edited close-ups, and eyes cropped from faces."""

from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from pupilmark.arrays import Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.ellipse import Ellipse
from pupilmark.geometry.eye_proportions import IRIS_IN_PUPIL_DISTANCES
from pupilmark.geometry.schema import EYE_OUTLINE_INDICES, PUPIL_INDICES
from pupilmark_dataset.labels import EyeAnnotation, FaceAnnotation
from pupilmark_dataset.synthesis import eye_warps
from pupilmark_dataset.synthesis.eye_artifacts import add_curved_lashes, add_glints, add_lamp_glints, add_lashes
from pupilmark_dataset.synthesis.eye_renderer import EyeGroundTruth, compute_visible_pupil_fraction
from pupilmark_dataset.synthesis.shading import blend, compute_ramp, create_pixel_grid
from pupilmark_train.data.augment import sample_log_uniform

EyeImage = tuple[Pixels, EyeGroundTruth]

# The iris size of close-ups with no iris label. Deriving it from the pupil would leak the pupil size through the crop.
_IRIS_IN_IMAGE_WIDTHS = 0.56
_CROP_SIDE_IN_IRISES = 6
_MIN_FACE_IRIS_PX = 6


def prepare_close_up(image: Pixels, label: EyeAnnotation) -> EyeImage:
    estimated_iris = Ellipse(
        label.pupil.center, max(_IRIS_IN_IMAGE_WIDTHS * min(image.shape[:2]), 1.3 * label.pupil.major)
    )
    red = image[..., 0].copy() if image.ndim == 3 else image
    return red, EyeGroundTruth(label.pupil, label.iris or estimated_iris, has_iris=label.iris is not None)


def augment_close_up(image: Pixels, truth: EyeGroundTruth, rng: Generator) -> EyeImage:
    """Vary the pupil size, contrasts, glints and eyelid, so that a network cannot infer a size from the person."""
    image, truth = _resize_pupil(image, truth, sample_log_uniform(rng, 0.55, 1.8))
    random_value = rng.random()
    if random_value < 0.07:
        image, truth = _paint_pupil(image, truth, rng.uniform(1.4, 2.5), rng)
    elif truth.has_iris and random_value < 0.4:
        image, truth = _paint_pupil(*_brighten_iris(image, truth, rng), rng.uniform(0.05, 0.6), rng)
    elif truth.has_iris and random_value < 0.52:
        image = _darken_iris(image, truth, rng)
    if (random_value := rng.random()) < 0.3:
        levels = image / np.float32(255)
        if random_value < 0.15:
            levels = add_glints(levels, truth.iris, rng)
        else:
            levels = add_lamp_glints(levels, truth.pupil, truth.iris, rng)
        image = cv2.convertScaleAbs(levels, alpha=255)
    return _lower_eyelid(image, truth, rng) if rng.random() < 0.27 else (image, truth)


def extract_face_eyes(image: Pixels, face: FaceAnnotation, rng: Generator) -> Iterator[EyeImage]:
    """Yield a crop of each eye of `face`, with a known pupil center and an unknown pupil size."""
    if not (face.supervised_mask[PUPIL_INDICES].all() and np.isfinite(face.points[EYE_OUTLINE_INDICES]).all()):
        return
    if "occlusion" in face.attributes:  # WFLW labels pupils behind sunglasses too
        return
    for side, (_, upper, _, lower) in enumerate(EYE_OUTLINE_INDICES):
        width = face.iris_widths[side] if face.iris_widths else IRIS_IN_PUPIL_DISTANCES * face.pupil_distance
        if width < _MIN_FACE_IRIS_PX:
            continue
        size = round(_CROP_SIDE_IN_IRISES * width)
        crop = Crop(face.points[PUPIL_INDICES[side]], size * face.crop.side / abs(face.crop.side))
        pixels, points = crop.extract(image, size, channel=0), crop.from_image(face.points, size)
        if rng.random() < 0.4:
            eye_warps.shift_gaze(pixels, points, side, rng.uniform(-0.45, 0.45))
        if rng.random() < 0.25:
            eye_warps.close_eyelid(pixels, points, side, min(1.0, rng.uniform(0.5, 1.5)))
        top, bottom, pupil = (
            points[upper].imag,
            points[lower].imag,
            Ellipse(complex(points[PUPIL_INDICES[side]]), 0.35 * width),
        )
        label_flags = {"has_pupil_size": False, "has_iris": bool(face.iris_widths)}
        openness = max(0, bottom - top) / width
        yield (
            pixels,
            EyeGroundTruth(
                pupil,
                Ellipse(pupil.center, width),
                openness=openness,
                visible_pupil_fraction=compute_visible_pupil_fraction(top, bottom, pupil),
                **label_flags,
            ),
        )


def _measure_iris_level(image: Pixels, truth: EyeGroundTruth) -> float:
    """Return the median gray level on a circle between the pupil's edge and the limbus."""
    radius = (truth.pupil.major + truth.iris.minor) / 4
    points = (truth.pupil.center + radius * np.exp(1j * np.linspace(0, 2 * np.pi, 32)[None])).astype(np.complex64)
    levels = cv2.remap(image, points.real.copy(), points.imag.copy(), cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    return float(np.clip(np.median(levels), 5, 180))


def _apply_tone_curve(image: Pixels, inputs: list[float], outputs: list[float]) -> Pixels:
    return cv2.LUT(image, np.interp(np.arange(256), inputs, outputs).round().clip(0, 255).astype(np.uint8))


def _brighten_iris(image: Pixels, truth: EyeGroundTruth, rng: Generator) -> EyeImage:
    """Make the iris almost as bright as the sclera, as in infrared."""
    level, new_level = _measure_iris_level(image, truth), rng.uniform(100, 170)
    outputs = [new_level * rng.uniform(0.2, 0.8), new_level, new_level * rng.uniform(1.15, 1.8)]
    return _apply_tone_curve(image, [0, level, 255], outputs), replace(truth, has_faint_iris=True)


def _darken_iris(image: Pixels, truth: EyeGroundTruth, rng: Generator) -> Pixels:
    """Make the iris almost as dark as the pupil."""
    black_level, knee = rng.uniform(5, 30), 1.2 * _measure_iris_level(image, truth)
    return _apply_tone_curve(image, [0, knee, 255], [black_level, black_level + rng.uniform(2, 20), 255])


def _paint_pupil(image: Pixels, truth: EyeGroundTruth, relative_level: float, rng: Generator) -> EyeImage:
    """Cover the pupil with a slightly larger one that is `relative_level` times as bright as the iris."""
    pupil = replace(truth.pupil, major=truth.pupil.major * 1.1 + 2)
    radius = np.abs(pupil.to_unit_circle(create_pixel_grid(*image.shape)))
    alpha = compute_ramp(1 - radius, rng.uniform(0.04, 0.12) * truth.iris.major / pupil.major)
    painted = blend(image.astype(np.float32), relative_level * _measure_iris_level(image, truth), alpha)
    return cv2.convertScaleAbs(painted), replace(truth, pupil=pupil)


def _resize_pupil(image: Pixels, truth: EyeGroundTruth, factor: float) -> EyeImage:
    """Scale the pupil by `factor`, stretching the iris radially as dilation does."""
    outer_radius = 0.88 * truth.iris.minor / truth.pupil.major  # in pupil radii
    factor = min(factor, 0.78 * outer_radius)
    if outer_radius < 1.4:
        return image, truth
    grid = create_pixel_grid(*image.shape)
    radius = np.abs(truth.pupil.to_unit_circle(grid)).clip(min=1e-3)
    # The pupil's edge moves rigidly, so that its blur does not reveal the scale factor.
    source_radius = np.interp(
        radius, [0, factor - 0.15, factor + 0.15, outer_radius, 1e3], [0, 0.85, 1.15, outer_radius, 1e3]
    )
    source = ((grid - truth.pupil.center) * (source_radius / radius) + truth.pupil.center).astype(np.complex64)
    warped = cv2.remap(image, source.real.copy(), source.imag.copy(), cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return warped, replace(truth, pupil=replace(truth.pupil, major=truth.pupil.major * factor))


def _lower_eyelid(pixels: Pixels, truth: EyeGroundTruth, rng: Generator) -> EyeImage:
    """Stretch the skin above the iris downward over it."""
    (height, width), center, iris = pixels.shape, truth.iris.center, truth.iris.major
    x, y = np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)[:, None]
    drop = rng.uniform(0.2, 1.35)
    start = max(center.imag - iris * rng.uniform(0.5, 0.65), 8)
    edge = center.imag + iris * (drop - 0.55) + rng.normal(0.12 - 0.3 * drop, 0.08) * (x - center.real) ** 2 / iris
    edge = edge.clip(min=start).astype(np.float32)
    lid = cv2.remap(
        pixels, x + 0 * y, (y * (start / edge)).astype(np.float32), cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    alpha = ((edge - y) / 2 + 0.5).clip(0, 1)
    image = (pixels * (1 - alpha) + lid * alpha) * (
        1 - rng.uniform(0.1, 0.7) * np.exp(-(((y - edge) / (0.06 * iris)) ** 2))
    )
    draw_lashes = add_lashes if rng.random() < 0.6 else add_curved_lashes
    white_level = 1.5 * cv2.mean(pixels)[0] + 1
    image = white_level * draw_lashes(image / white_level, x + 1j * edge, iris * rng.uniform(0.05, 0.35), 1, rng)
    top = float(edge[int(np.clip(center.real, 0, width - 1))])
    # The lower eyelid is not labeled, so the openness is known only when the eye is certainly closed.
    openness = 0.0 if top > center.imag + 0.4 * iris else None
    return cv2.convertScaleAbs(image), replace(
        truth, openness=openness, visible_pupil_fraction=compute_visible_pupil_fraction(top, np.inf, truth.pupil)
    )
