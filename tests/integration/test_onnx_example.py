"""The example in docs/onnx.md, which uses only ONNX Runtime and OpenCV, agrees with the package."""

import ast
from functools import cache

import cv2
import numpy as np
import pytest

from pupilmark import Landmarker, read_image
from pupilmark.geometry.crop import compute_pupil_distance
from pupilmark.geometry.points import xy_to_points
from pupilmark.model import SHIPPED_MODELS_DIRECTORY
from pupilmark.verification.sample_inputs import PORTRAITS
from support.manual import get_page_text, list_code_blocks

(EXAMPLE_CODE,) = list_code_blocks(get_page_text("onnx.md"), "python")
MAX_DIFFERENCE_PERCENT = 0.1


@cache
def load_models(name):
    """Return the example's model and the package's."""
    exec(EXAMPLE_CODE, namespace := {"__name__": "example"})
    return namespace["FaceModel"](SHIPPED_MODELS_DIRECTORY / name), Landmarker(SHIPPED_MODELS_DIRECTORY / name, "cpu")


def transform_portrait(index, scale, degrees):
    image = cv2.resize(read_image(PORTRAITS[index].path), None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
    height, width = image.shape[:2]
    return cv2.warpAffine(image, cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1), (width, height))


def measure_difference_percent(model_name, image):
    """Return the largest landmark difference, in percent of the interpupillary distance."""
    example_model, landmarker = load_models(model_name)
    (face,) = landmarker.detect(image)
    actual, expected = xy_to_points(example_model.detect_face(image[..., ::-1].copy())), xy_to_points(face.points)
    return 100 * np.abs(actual - expected).max() / compute_pupil_distance(expected, face.schema)


def test_example_imports_only_onnxruntime_opencv_and_numpy():
    nodes = list(ast.walk(ast.parse(EXAMPLE_CODE)))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert modules == {"json", "pathlib", "cv2", "numpy", "onnxruntime"}


@pytest.mark.parametrize("model_name", ["default", "fast", "fp32"])
@pytest.mark.parametrize("portrait_index", [0, 1])
@pytest.mark.parametrize(("scale", "degrees"), [(1, 0), (0.5, 20), (2.3, -35)])
def test_example_matches_package(model_name, portrait_index, scale, degrees):
    image = transform_portrait(portrait_index, scale, degrees)
    assert measure_difference_percent(model_name, image) < MAX_DIFFERENCE_PERCENT


def test_example_matches_package_where_the_crop_leaves_the_image(portrait):
    assert measure_difference_percent("default", portrait[140:401, 190:]) < MAX_DIFFERENCE_PERCENT


def test_example_finds_no_face_in_noise():
    noise = np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
    assert load_models("default")[0].detect_face(noise) is None
