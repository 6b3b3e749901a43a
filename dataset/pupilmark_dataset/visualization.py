"""Draws a face or eye annotation on a crop of its image."""

import math

import cv2
import numpy as np

from pupilmark.arrays import Pixels, Points
from pupilmark.drawing import GREEN, RED, YELLOW, copy_as_rgb, draw_dot
from pupilmark.geometry.crop import Crop
from pupilmark.imaging.image_io import read_image
from pupilmark_dataset.labels import EyeAnnotation, FaceAnnotation, ImageAnnotation

_IMAGE_SIZE = 256


def draw_label(label: ImageAnnotation, prediction: Points | None = None) -> Pixels:
    """Return a (256, 256, 3) RGB crop with `label` drawn on it, and the (n,) `prediction` in red.

    The subject's right landmarks are yellow and the others green. Unsupervised points are unfilled.
    """
    image = read_image(label.image)
    if isinstance(label, EyeAnnotation):
        crop = Crop(label.pupil.center, max(image.shape[:2]))
        canvas = copy_as_rgb(crop.extract(image, _IMAGE_SIZE, keep_color=True))
        for ellipse, color in ((label.pupil, YELLOW), (label.iris, GREEN)):
            if ellipse:
                crop_ellipse = crop.ellipse_from_image(ellipse, _IMAGE_SIZE)
                shape = (
                    (crop_ellipse.center.real, crop_ellipse.center.imag),
                    (crop_ellipse.major, crop_ellipse.minor),
                    math.degrees(crop_ellipse.radians),
                )
                cv2.ellipse(canvas, shape, color, 1, cv2.LINE_AA)
        return canvas

    assert isinstance(label, FaceAnnotation)
    crop = Crop(label.crop.center, 1.4 * abs(label.crop.side))
    canvas = copy_as_rgb(crop.extract(image, _IMAGE_SIZE, keep_color=True))
    for mean_point, point, is_supervised in zip(
        label.schema.template, crop.from_image(label.points, _IMAGE_SIZE), label.supervised_mask, strict=True
    ):
        if np.isfinite(point):
            draw_dot(canvas, point, 2, YELLOW if mean_point.real < 0 else GREEN, filled=is_supervised)
    for point in [] if prediction is None else crop.from_image(prediction, _IMAGE_SIZE):
        draw_dot(canvas, point, 1.5, RED)
    return canvas
