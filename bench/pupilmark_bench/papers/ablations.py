"""Ablations of the edge recipe's SpatialModel and shared pyramid, at equal training time."""

import cmath
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from pupilmark.arrays import Array, Pixels
from pupilmark.geometry.crop import Crop
from pupilmark.geometry.points import get_resize_offset
from pupilmark.imaging.conversion import to_gray
from pupilmark.imaging.image_io import read_image
from pupilmark.model import Model
from pupilmark.utils.tables import Cell, Table
from pupilmark_bench.evaluation.accuracy import SCORE_COLUMNS, LandmarkScores
from pupilmark_bench.papers.false_peaks import measure_peak_suppression
from pupilmark_bench.papers.study import Study, create_fp32_detector, create_fp32_runner
from pupilmark_dataset import metrics
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_export.float_graph import FloatGraph
from pupilmark_train.data.augment import choose_random
from pupilmark_train.recipe import load_recipe

_DEFAULT_MINUTES = 10
_SCENE_PX, _SCENE_SIDE_IN_CROPS = 320, 2.6
_FALSE_PEAK_FACES = 200


def run_experiment(study: Study, minutes: float | None, epochs: int | None, seeds: int) -> None:
    edge = load_recipe("edge")
    assert edge.detector
    recipes = {
        "edge": edge,
        "no-spatial": replace(edge, spatial=None),
        "one-scale": replace(edge, detector=replace(edge.detector, pyramid_scales=1)),
    }
    trained = {
        name: study.train(replace(recipe, name=name), name, minutes or _DEFAULT_MINUTES)
        for name, recipe in recipes.items()
    }
    detectors = {name: create_fp32_detector(create_fp32_runner(weights)) for name, weights in trained.items()}

    faces, rows = study.test_faces, []
    for condition, perturb in _CONDITIONS.items():
        rng = np.random.default_rng(0)
        errors: dict[str, list[Array]] = {name: [] for name in detectors}
        for face in faces:
            scene, label = _extract_scene(face)
            scene = perturb(scene, label, faces, rng)
            for name, detect in detectors.items():
                errors[name].append(
                    metrics.compute_landmark_errors(label, metrics.find_nearest_face(label, detect(scene)))
                )
        rows += [
            [f"{condition}: {name}", *LandmarkScores.from_errors(np.array(face_errors)).row]
            for name, face_errors in errors.items()
        ]
    study.tables.append(Table("Errors in % of the pupil distance", ["", *SCORE_COLUMNS], rows))

    graphs = {"the shipped model, INT8": Model.open().load_graph("landmarks", "cpu")}
    for name, weights in trained.items():
        graphs[name] = FloatGraph(weights).to_cpu_graph()
    inputs = [
        face.crop.extract(read_image(face.image), edge.detector.input_size)
        for face in faces[:: len(faces) // _FALSE_PEAK_FACES + 1]
    ]
    trials = {name: measure_peak_suppression(graph, edge.detector.grid, inputs) for name, graph in graphs.items()}
    rates: list[list[Cell]] = [
        [name, len(is_suppressed), metrics.compute_percentage(is_suppressed)] for name, is_suppressed in trials.items()
    ]
    study.tables.append(Table("A planted false peak, as strong as the true one", ["", "trials", "suppressed %"], rates))


def _extract_scene(face: FaceAnnotation) -> tuple[Pixels, FaceAnnotation]:
    """Return the face with its surroundings at a fixed scale, so that a condition perturbs all faces equally."""
    crop = Crop(face.crop.center, abs(face.crop.side) * _SCENE_SIDE_IN_CROPS)
    origin, step = crop.get_pixel_grid(_SCENE_PX)
    label = face.rescale(origin - get_resize_offset(step), 1 / abs(step))
    return crop.extract(read_image(face.image), _SCENE_PX), label


def _paste_disc(scene: Pixels, source: FaceAnnotation, source_crop: Crop, target: Crop, radius: float) -> Pixels:
    """Copy `source_crop` of the `source` image onto `target`, inside a disc whose `radius` is in `target` sides."""
    step = source_crop.side / target.side
    crop = Crop(source_crop.center + ((_SCENE_PX - 1) * (0.5 + 0.5j) - target.center) * step, step * _SCENE_PX)
    y, x = np.indices(scene.shape)
    patch = crop.extract(to_gray(read_image(source.image)), _SCENE_PX)
    return np.where(np.abs(x + 1j * y - target.center) < radius * abs(target.side), patch, scene)


def _add_occlusion(scene: Pixels, label: FaceAnnotation, faces: Sequence[FaceAnnotation], rng: Generator) -> Pixels:
    """Cover one landmark with a disc of hair or clothing from another image, 0.4 crop sides in diameter."""
    other = choose_random(rng, faces)
    source_crop = other.crop.transform(rng.choice([-0.7j, 0.9j]), 0.6)
    return _paste_disc(
        scene, other, source_crop, Crop(rng.choice(label.points[label.supervised_mask]), label.crop.side), radius=0.2
    )


def _add_second_face(scene: Pixels, label: FaceAnnotation, faces: Sequence[FaceAnnotation], rng: Generator) -> Pixels:
    """Paste an adjacent face, so that its nearer eye and mouth corner lie inside the crop."""
    other = choose_random(rng, faces)
    target = label.crop.transform(
        rng.choice([-0.66, 0.66]) + 1j * rng.uniform(-0.1, 0.2), cmath.rect(1, rng.normal(0, 0.1))
    )
    return _paste_disc(scene, other, other.crop, target, radius=0.36)


_CONDITIONS: dict[str, Callable[[Pixels, FaceAnnotation, Sequence[FaceAnnotation], Generator], Pixels]] = {
    "clean": lambda scene, *_: scene,
    "occluded": _add_occlusion,
    "second face": _add_second_face,
}
