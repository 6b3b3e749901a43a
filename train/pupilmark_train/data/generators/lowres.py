"""Training samples for the low-resolution models, prepared as in Wang et al. (2016), section 5.1."""

import cmath

import cv2
import numpy as np
from numpy.random import Generator
from tqdm import tqdm

from pupilmark.arrays import Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.input_spec import to_channels_first
from pupilmark.geometry.points import is_inside_image, points_to_xy
from pupilmark.geometry.schema import FIVE_POINT_SCHEMA
from pupilmark_dataset.five_points import BOX_MARGIN, BOX_MARGIN_JITTER, compute_face_box, get_five_point_labels
from pupilmark_train.data import augment
from pupilmark_train.data.generators.base import Sample, Sampler
from pupilmark_train.data.image_store import DataSplit, StoredFace
from pupilmark_train.models.lowres_network import LOWRES_INPUT_SIZE, LowresNetwork

# The layout of one preprocessed face in the image store.
_RECORD_DTYPE = np.dtype(
    [
        ("pixels", np.uint8, (3, LOWRES_INPUT_SIZE, LOWRES_INPUT_SIZE)),
        ("points", np.float32, (5, 2)),
        ("supervised_mask", bool, 5),
    ]
)


class LowresSampler(Sampler):
    """Faces are preprocessed before training, since doing so for each sample would cost more than the network."""

    def __init__(self, split: DataSplit, network: LowresNetwork) -> None:
        super().__init__(split, LOWRES_INPUT_SIZE)
        self._input_spec, self._is_augmented = network.input_spec, network.spec.varied_copies > 0
        self._record_indices: list[int] = []
        rng = np.random.default_rng(0)
        for face in tqdm(split.faces, "preparing faces", leave=False, disable=None):
            image = split.store[face.image_index]
            # A dataset with no nose tip label must not dominate those that have one.
            copy_count = network.spec.varied_copies // (1 if get_five_point_labels(face.label)[1].all() else 5)
            for _ in range(max(copy_count, 1)):
                self._record_indices.append(
                    split.store.add(np.frombuffer(self._create_record(face, image, rng), np.uint8))
                )

    def sample(self, rng: Generator) -> Sample:
        return self._read_record(augment.choose_random(rng, self._record_indices))

    def create_validation_samples(self, rng: Generator) -> list[Sample]:
        return [self._read_record(index) for index in rng.permutation(self._record_indices)[:4000]]

    def _read_record(self, index: int) -> Sample:
        record = self.split.store[index].view(_RECORD_DTYPE)[0]
        return {"pixels": record["pixels"], "points": record["points"], "supervised_mask": record["supervised_mask"]}

    def _create_record(self, face: StoredFace, image: Pixels, rng: Generator) -> bytes:
        box = compute_face_box(face.label, BOX_MARGIN + rng.uniform(-BOX_MARGIN_JITTER, BOX_MARGIN_JITTER))
        if self._is_augmented and rng.random() < 0.75:
            x, y, zoom, roll = rng.standard_normal(4).clip(-2.5, 2.5)
            box = box.transform(complex(x * 0.04, y * 0.05 - 0.02), cmath.exp(complex(zoom * 0.1 - 0.04, roll * 0.12)))
        points, supervised = get_five_point_labels(face.label)
        pixels = (
            self._simulate_low_resolution(box, image, rng)
            if self._is_augmented
            else self._input_spec.extract(box, image)
        )
        points = box.from_image(points, LOWRES_INPUT_SIZE)
        if self._is_augmented and rng.random() < 0.5:
            pixels, points = augment.flip_horizontally(pixels, points)
            points, supervised = points[FIVE_POINT_SCHEMA.mirror_indices], supervised[FIVE_POINT_SCHEMA.mirror_indices]
        record = (
            to_channels_first(pixels),
            np.nan_to_num(points_to_xy(points)),
            supervised & is_inside_image(points, pixels.shape),
        )
        return np.array(record, _RECORD_DTYPE).tobytes()

    def _simulate_low_resolution(self, box: Crop, image: Pixels, rng: Generator) -> Pixels:
        """Downsample to 10 to 64 pixels, vary the blur, color and exposure, and resize to the input size."""
        width = round(augment.sample_log_uniform(rng, 10, 64))
        reduced = cv2.resize(
            box.extract(image, 2 * width, keep_color=True), (width, width), interpolation=cv2.INTER_AREA
        )
        if rng.random() < 0.3:
            reduced = cv2.GaussianBlur(reduced, (0, 0), rng.uniform(0.4, 1.1))
        if reduced.ndim == 3:
            reduced = (
                cv2.cvtColor(reduced, cv2.COLOR_RGB2GRAY) if rng.random() < 0.15 else reduced * rng.uniform(0.9, 1.1, 3)
            )
        exposed = reduced * augment.sample_log_uniform(rng, 0.6, 1.25) + rng.normal(0, rng.uniform(0, 4), reduced.shape)
        reduced = augment.apply_gamma(exposed.clip(0, 255).astype(np.uint8), rng)
        return self._input_spec.extract(self._input_spec.get_full_image_crop(reduced.shape), reduced)
