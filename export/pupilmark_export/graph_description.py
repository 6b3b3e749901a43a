"""Descriptions of each graph's inputs and outputs, for `model.json` and the ONNX doc string."""

from typing import Any, NamedTuple

from pupilmark.geometry.crop import Crop, get_crop_template
from pupilmark.geometry.network_kinds import KIND_TRAITS, NetworkKind
from pupilmark.geometry.points import points_to_xy
from pupilmark.geometry.schema import LandmarkSchema


class _Description(NamedTuple):
    pixels: str
    crop: str
    outputs: str


_GRAY_PIXELS = "uint8 gray (BT.601 luma), batch x 1 x height x width; normalization is inside the graphs"
_LANDMARK_OUTPUTS = (
    "landmarks (batch, n, 2), x, y in input pixels, where (0, 0) is the center of the top-left pixel; "
    "confidence (batch, n); score (batch). The landmarks, with the subject's own left and right: {names}"
)
# Restates `Crop.from_landmarks` for readers of the model who do not use the runtime.
_FACE_CROP = (
    "a rotated square from an affine fit of crop_template to the landmarks. With points as complex x + iy and "
    "t = crop_template - (0.5 + 0.5i), c, a and b minimize the weighted mean of |c + a t + b conj(t) - landmark|^2, "
    "plus 0.002 |b|^2; the mouth corners have weight 3 and the others 1. The square's center is c, and its top edge "
    "vector is a (1 + clip(|b / a| - 0.08, 0, 1.5)). Outside the image, border pixels are replicated"
)
_DESCRIPTIONS: dict[NetworkKind, _Description] = {
    "landmarks": _Description(
        _GRAY_PIXELS,
        _FACE_CROP,
        _LANDMARK_OUTPUTS,
    ),
    "frame": _Description(
        _GRAY_PIXELS,
        "the whole image, centered and scaled to fit; outside it, border pixels are replicated",
        _LANDMARK_OUTPUTS,
    ),
    "lowres": _Description(
        "uint8 RGB, batch x 3 x 20 x 20",
        "a square face box, blurred with a sigma of sqrt(rate^2 - 1) pixels and downsampled by that rate",
        _LANDMARK_OUTPUTS,
    ),
    "search": _Description(
        _GRAY_PIXELS,
        "a square tile of the image",
        "crops (batch, 16, 4), each a face crop's center x, y and the vector x, y along its top edge, in input pixels; "
        "score (batch, 16), the highest first",
    ),
    "eye": _Description(
        "uint8 red or infrared, batch x 1 x size x size",
        "a square of 1.6 iris diameters, centered on the iris",
        "ellipses (batch, 2, 5), the pupil's and the iris's x, y and log major axis in input pixels, then "
        "log(major / minor) times the cosine and the sine of twice the major axis's angle; openness (batch, 3), the "
        "gap between the lids in iris diameters, then the cosine and the sine of the eye's roll, scaled by their "
        "certainty; chances (batch, 5), the probabilities that the eye is open, that the pupil is unoccluded, that its "
        "diameter is within 10%, that an eye is visible, and that the iris diameter is within 10%. Weights without "
        "extended_outputs give the first 1 and 3 columns",
    ),
}


def describe_graph(kind: NetworkKind, schema: LandmarkSchema) -> str:
    """Return the ONNX doc string."""
    pixels, crop, outputs = _DESCRIPTIONS[kind]
    return f"In: pixels, {pixels}. Crop: {crop}. Out: {outputs.format(names=', '.join(schema.names))}."


def describe_preprocessing(kind: NetworkKind, schema: LandmarkSchema, has_eye_network: bool) -> dict[str, Any]:
    """Return the `preprocessing` entry of `model.json`, for a landmark network of this `kind`."""
    entry: dict[str, Any] = {"pixels": _DESCRIPTIONS[kind].pixels, "crop": _DESCRIPTIONS[kind].crop}
    if KIND_TRAITS[kind].uses_search:
        # Not rounded: a crop that differs by 1e-5 pixels already rounds some gray levels differently.
        entry["crop_template"] = points_to_xy(get_crop_template(schema) + (0.5 + 0.5j)).tolist()
        entry["crop_template_unit"] = "crop sides, from the crop's top-left corner"
        entry["mouth_corner_indices"] = schema.mouth_indices
        entry["pupil_indices"] = schema.pupil_indices
        converted = Crop(0, 1).to_schema_crop(schema)
        entry["proposal_to_crop"] = {"shift_down": converted.center.imag, "scale": abs(converted.side)}
    if has_eye_network:
        entry["eye"] = f"{_DESCRIPTIONS['eye'].pixels}: {_DESCRIPTIONS['eye'].crop}"
    return entry
