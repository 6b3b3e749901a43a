"""Network inputs from unlabeled images, cropped exactly as the runtime crops them."""

from collections.abc import Callable, Iterator
from pathlib import Path

from tqdm import tqdm

from pupilmark.arrays import Pixels
from pupilmark.errors import PupilmarkError
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.input_spec import InputSpec
from pupilmark.geometry.network_kinds import NetworkRole
from pupilmark.geometry.schema import DEFAULT_SCHEMA, LandmarkSchema
from pupilmark.imaging.pyramid import ImagePyramid
from pupilmark.inference.face_detector import TwoStageDetector
from pupilmark.inference.pupil_estimator import PupilEstimator
from pupilmark.inference.tasks import run_task
from pupilmark.log import log
from pupilmark.sources.base import Source
from pupilmark.sources.factory import create_sources
from pupilmark_dataset.five_points import estimate_face_box
from pupilmark_dataset.loading import find_test_images
from pupilmark_dataset.readers.eyes import MASK_SUFFIX
from pupilmark_dataset.splits import SplitRule

DEFAULT_MAX_FRAMES = 1000
_MIN_PROPOSAL_SCORE = 0.6
_MAX_FACE_CROP_PX = 64
_MIN_FACE_FRACTION_OF_TILE = 1 / 7

NetworkInputs = dict[NetworkRole, Pixels]
"""Each network's input, extracted from one frame."""
InputExtractor = Callable[[Pixels], NetworkInputs | None]
"""Returns None for a frame with no face or no open eye."""


def generate_calibration_inputs(
    source: str,
    extract_inputs: InputExtractor,
    max_frames: int,
    *,
    allow_test_sets: bool = False,
    schema: LandmarkSchema = DEFAULT_SCHEMA,
) -> Iterator[NetworkInputs]:
    """Yield the network inputs of each usable frame, out of at most `max_frames` sampled evenly from `source`.

    Args:
        source: An image, video, directory or glob pattern. Pupil masks among its files are skipped.
        extract_inputs: Converts an RGB frame to network inputs, or to None to skip the frame.
        max_frames: The maximum number of frames to sample.
        allow_test_sets: Whether to include the images of a directory's test split.
        schema: The landmarks of the directory's label files, which are read only to identify that split.

    Raises:
        PupilmarkError: `source` is live, or has no usable frame.
    """
    sources = create_sources([source], decoder="software")
    if any(source.is_live for source in sources):
        raise PupilmarkError(f"{sources[0].name}: cannot sample a live source; record it, and pass the video")
    if len(sources) > 1 or Path(source).is_dir():
        sources = [entry for entry in sources if not entry.name.lower().endswith(f"{MASK_SUFFIX}.png")]
        if not sources:
            raise PupilmarkError(f"{source}: holds only pupil masks; pass the images that they label")
    if not allow_test_sets and Path(source).is_dir():
        sources = _exclude_test_sets(Path(source), sources, schema)
    frame_count = usable_count = 0
    for frame in tqdm(_sample_frames(sources, max_frames), "finding faces", unit=" frames", leave=False, disable=None):
        frame_count += 1
        if inputs := extract_inputs(frame):
            usable_count += 1
            yield inputs
    if not usable_count:
        raise PupilmarkError(
            f"{source}: no face in any of its {frame_count} frames; pass images of faces, or of eyes for an eye network"
        )
    if usable_count < frame_count:
        log.info(f"{source}: skipped {frame_count - usable_count} of {frame_count} frames with no face")


def extract_two_stage_inputs(frame: Pixels, face_detector: TwoStageDetector) -> NetworkInputs | None:
    """Return the crop of the first face in `frame` and the search tile that shows it, or None without a face."""
    levels = face_detector.get_search_levels(frame)
    crops = [prediction.crop for prediction in run_task(face_detector.find_faces(frame, levels, count=1))]
    # Undertrained landmark weights confirm no face but must still export, so fall back to the search proposals.
    crops = crops or [
        crop
        for crop, score in run_task(face_detector.propose_crops(levels[0], ImagePyramid(frame).extract))
        if score > _MIN_PROPOSAL_SCORE
    ]
    if not crops:
        return None
    face_crop = crops[0]
    # Use the coarsest tile in which the face is large enough to be detected.
    nearest_tiles = [min(tiles, key=lambda tile: abs(tile.center - face_crop.center)) for tiles in levels[:-1]]
    tile = next(
        (tile for tile in nearest_tiles if abs(face_crop.side) > abs(tile.side) * _MIN_FACE_FRACTION_OF_TILE),
        nearest_tiles[-1],
    )
    return {
        "landmarks": face_crop.extract(frame, face_detector.landmarks.input_spec.size),
        "search": tile.extract(frame, face_detector.search.input_spec.size),
    }


def extract_single_stage_inputs(
    frame: Pixels, face_detector: TwoStageDetector, input_spec: InputSpec
) -> NetworkInputs | None:
    """Return the input of a network that has no search stage, or None if `face_detector` finds no face.

    For a network that needs a face box, an image of at most `_MAX_FACE_CROP_PX` pixels is treated as the box.
    """
    if input_spec.traits.needs_box and max(frame.shape[:2]) <= _MAX_FACE_CROP_PX:
        return {"landmarks": input_spec.extract(input_spec.get_full_image_crop(frame.shape), frame)}
    for prediction in run_task(face_detector.detect(frame, None)):
        crop = (
            estimate_face_box(prediction.predicted_crop)
            if input_spec.traits.needs_box
            else input_spec.get_full_image_crop(frame.shape)
        )
        return {"landmarks": input_spec.extract(crop, frame)}
    return None


def extract_eye_inputs(
    frame: Pixels, face_detector: TwoStageDetector, pupil_estimator: PupilEstimator
) -> NetworkInputs | None:
    """Return an eye crop from the face in `frame`, or else from `frame` as a close-up; None if the eye is closed."""
    if faces := run_task(face_detector.detect(frame, None)):
        eye = run_task(pupil_estimator.predict_in_face(frame, faces[0]))[0]
    else:
        eye = run_task(pupil_estimator.converge_from_crop(frame, Crop.from_box(0, 0, frame.shape[1], frame.shape[0])))
    return {"eye": eye.network_input} if eye.is_open else None


def _sample_frames(sources: list[Source], max_frames: int) -> Iterator[Pixels]:
    """Yield at most `max_frames` RGB frames, evenly spaced over `sources`."""
    if len(sources) > max_frames:
        sources = [sources[index * len(sources) // max_frames] for index in range(max_frames)]
    for source in sources:
        quota, sampled_count = max_frames // len(sources), 0
        for frame in source.read_frames():
            if frame.index * quota >= sampled_count * (source.expected_frame_count or 1):
                yield frame.get_color_pixels()
                sampled_count += 1
                if sampled_count == quota:
                    break


def _exclude_test_sets(directory: Path, sources: list[Source], schema: LandmarkSchema) -> list[Source]:
    test_images = find_test_images(directory, schema)
    split_rule = SplitRule(directory)
    remaining = [
        source
        for source in sources
        if not (source.path and (source.path in test_images or split_rule.is_in_test_directory(source.path)))
    ]
    if not remaining:
        raise PupilmarkError(
            f"{directory}: holds only a test set, which must not be used for calibration; pass other images"
        )
    if len(remaining) < len(sources):
        log.warning(f"{directory}: skipped {len(sources) - len(remaining)} images that belong to a test set")
    return remaining
