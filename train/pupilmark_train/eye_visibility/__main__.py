"""Trains the eye visibility classifier on the default model's predictions for labeled training faces."""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import click
import numpy as np
import torch

from pupilmark.arrays import Array, Pixels
from pupilmark.cli.options import PATH_TYPE, overwrite_option
from pupilmark.geometry.crop import Crop
from pupilmark.imaging.conversion import to_gray
from pupilmark.imaging.file_types import list_image_files
from pupilmark.imaging.image_io import read_image
from pupilmark.inference.eye_state import get_outline_confidences, has_resolved_eyes
from pupilmark.inference.eye_visibility import extract_eye_patches
from pupilmark.inference.landmark_predictor import DEFAULT_MIN_SCORE, LandmarkPredictor
from pupilmark.inference.tasks import run_task
from pupilmark.landmarker import Landmarker
from pupilmark.utils.atomic_write import write_atomically
from pupilmark.utils.output_policy import OutputPolicy
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_dataset.loading import read_training_faces
from pupilmark_train.eye_visibility.classifier import EyeSamples, VisibilityClassifier, fit_classifier
from pupilmark_train.eye_visibility.samples import CROP_SIZE, PADDED_SIZE, FaceCrop, create_sample

_VALIDATION_FRACTION = 0.15
_VARIANTS_PER_FACE, _EPOCH_COUNT = 2, 5
_MAX_TEXTURE_COUNT = 400
_MAX_CROP_SHIFT = 0.125  # in crop sides, from the label's crop to the predicted one
# Faces that may have hidden eyes are excluded. 300W has no attribute for them.
_EXCLUDED_DATASETS, _OCCLUSION_ATTRIBUTES = {"300w"}, {"glasses", "occlusion"}


def extract_faces(predictor: LandmarkPredictor, labels: Sequence[FaceAnnotation]) -> Iterator[FaceCrop]:
    """Yield the faces that the network finds, and whose eyes are large and frontal enough to be judged."""
    for path, image_labels in groupby(sorted(labels, key=lambda label: label.image), lambda label: label.image):
        image = to_gray(read_image(path))
        for label in image_labels:
            (prediction,) = run_task(predictor.predict(image, [label.crop]))
            is_found = abs((prediction.predicted_crop.center - label.crop.center) / label.crop.side) < _MAX_CROP_SHIFT
            if is_found and prediction.score > DEFAULT_MIN_SCORE and has_resolved_eyes(prediction):
                padded = label.crop.transform(factor=PADDED_SIZE / CROP_SIZE)
                points = padded.from_image(prediction.points, PADDED_SIZE)
                yield FaceCrop(padded.extract(image, PADDED_SIZE), points)


def collect_samples(predictor: LandmarkPredictor, variants: Iterable[tuple[Pixels, Array]]) -> EyeSamples:
    """Run the landmark network on each (crop, visibility), and keep those in which it finds a face."""
    patches, confidences, labels = [], [], []
    for pixels, visibility in variants:
        (prediction,) = run_task(predictor.predict(pixels, [Crop.from_box(0, 0, CROP_SIZE, CROP_SIZE)]))
        if prediction.score > DEFAULT_MIN_SCORE:
            patches.append(np.array(extract_eye_patches(prediction)))
            confidences.append(get_outline_confidences(prediction))
            labels.append(visibility)
    return EyeSamples(np.array(patches), np.array(confidences, np.float32), np.array(labels, np.float32))


@click.command()
@click.argument("directory", type=PATH_TYPE)
@click.argument("textures", type=PATH_TYPE)
@click.option("--out", type=PATH_TYPE, required=True, help="The .npy file of weights.")
@overwrite_option
def main(directory: Path, textures: Path, out: Path, overwrite: bool) -> None:
    """Train on the labeled faces in DIRECTORY. TEXTURES has images without faces, for reflections and occluders."""
    labels = [
        label
        for label in read_training_faces(directory)
        if label.dataset not in _EXCLUDED_DATASETS
        and _OCCLUSION_ATTRIBUTES.isdisjoint(label.attributes)
        and label.split_rank >= _VALIDATION_FRACTION
    ]
    texture_paths = list_image_files(textures)
    images = [to_gray(read_image(path)) for path in texture_paths[:: len(texture_paths) // _MAX_TEXTURE_COUNT + 1]]
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    with OutputPolicy("eye-visibility", [directory], overwrite=overwrite) as policy, Landmarker() as landmarker:
        policy.claim_files(out)
        predictor = LandmarkPredictor(landmarker.networks.landmarks)
        faces = list(extract_faces(predictor, labels))
        samples = collect_samples(predictor, (create_sample(face, images, rng) for face in faces * _VARIANTS_PER_FACE))
        classifier = VisibilityClassifier()
        fit_classifier(classifier, samples, _EPOCH_COUNT)
        content = io.BytesIO()
        np.save(content, classifier.export_weights())
        write_atomically(out, content.getvalue())


if __name__ == "__main__":
    main()
