"""Facial landmarks and pupils in real time, on small devices.

>>> faces = Landmarker().detect(read_image("portrait.jpg"))
>>> x, y = faces[0]["right_pupil"]
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pupilmark.drawing import draw_faces
    from pupilmark.errors import PupilmarkError
    from pupilmark.eye_regions import eye_region
    from pupilmark.geometry.schema import NAMES
    from pupilmark.imaging.image_io import read_image
    from pupilmark.landmarker import Landmarker
    from pupilmark.outputs.frame_result import FrameResult
    from pupilmark.results import Face
    from pupilmark.streaming import stream

# Official ONNX Runtime builds otherwise store a device id and send telemetry. The variable is read at import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "NAMES",
    "Face",
    "FrameResult",
    "Landmarker",
    "PupilmarkError",
    "draw_faces",
    "eye_region",
    "read_image",
    "stream",
]

# Exports are imported lazily, so that the CLI starts quickly and can report a missing dependency.
_MODULE_BY_EXPORT = {
    "NAMES": "geometry.schema",
    "Face": "results",
    "FrameResult": "outputs.frame_result",
    "Landmarker": "landmarker",
    "PupilmarkError": "errors",
    "draw_faces": "drawing",
    "eye_region": "eye_regions",
    "read_image": "imaging.image_io",
    "stream": "streaming",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'pupilmark' has no attribute {name!r}")
    return getattr(import_module(f"pupilmark.{_MODULE_BY_EXPORT[name]}"), name)
