"""Reproduces the eight models and two claims of Wang et al. (2016), and compares `lowres` with `default`."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from pupilmark.arrays import Pixels, Points
from pupilmark.backends.base import Runner
from pupilmark.backends.timing import measure_run_seconds
from pupilmark.geometry.points import xy_to_points
from pupilmark.geometry.schema import FIVE_POINT_SCHEMA
from pupilmark.landmarker import Landmarker
from pupilmark.utils.tables import Cell, Table
from pupilmark_bench.baselines.torch_peer import EagerRunner
from pupilmark_bench.evaluation.accuracy import DetectFunction, create_detect_function
from pupilmark_bench.evaluation.box_accuracy import BoxAccuracy, extract_boxed_faces, score_boxes
from pupilmark_bench.html_report import EmbeddedImage
from pupilmark_bench.papers.figures import plot_masks
from pupilmark_bench.papers.study import Study, create_fp32_detector, create_fp32_runner
from pupilmark_bench.performance.latency import pin_to_cores
from pupilmark_dataset.five_points import to_five_points
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_train.recipe import load_recipe
from pupilmark_train.weights import Weights

MODELS = ("m1", "m2", "m2-prime", "m3", "m4", "m4-prime", "m1-distr", "m4-distr")
_MULTI_SEED_MODELS = ("m1", "m4", "m4-distr")
_BATCH_SIZE = 64
_FACE_WIDTHS = (12, 16, 20, 24, 32, 48)


def run_experiment(study: Study, minutes: float | None, epochs: int | None, seeds: int) -> None:
    faces = extract_boxed_faces(study.test_faces)
    scores: dict[str, list[BoxAccuracy]] = {}
    first_seed_models: dict[str, tuple[Weights, Runner]] = {}
    for name in MODELS:
        recipe = load_recipe(name)
        for seed in range(seeds if name in _MULTI_SEED_MODELS else 1):
            seeded_recipe = recipe.with_training(epochs=epochs or recipe.training.epochs, seed=seed)
            weights = study.train(seeded_recipe, f"{name}-seed{seed}", minutes)
            runner = create_fp32_runner(weights)
            first_seed_models.setdefault(name, (weights, runner))
            scores.setdefault(name, []).append(score_boxes(create_fp32_detector(runner), faces))

    for metric, title in (
        ("mean_error_of_found", "Figure 14: mean error, % of the box's width"),
        ("over_5_percent", "Figure 15: % of errors over 5%"),
        ("over_10_percent", "Figure 16: % of errors over 10%"),
    ):
        rows: list[list[Cell]] = []
        for name, runs in scores.items():
            values = np.array(
                [
                    [
                        getattr(accuracy, metric).get(landmark_name, np.nan)
                        for landmark_name in (*FIVE_POINT_SCHEMA.names, "all")
                    ]
                    for accuracy in runs
                ]
            )
            rows.append([name, *values.mean(axis=0).tolist(), " ".join(f"{value:.2f}" for value in values[:, -1])])
        study.tables.append(Table(title, ["", *FIVE_POINT_SCHEMA.names, "all", "all, by seed"], rows))
    latency_rows = [[name, *_measure_latencies_us(*pair)] for name, pair in first_seed_models.items()]
    study.tables += [
        Table(
            "The claims, as ratios of the means over seeds",
            ["", "claimed", "measured"],
            list(_generate_claim_rows(scores)),
        ),
        Table(
            "Figure 17: microseconds a face, FP32",
            ["", "single", f"in {_BATCH_SIZE}s", "PyTorch, single"],
            latency_rows,
            digits=1,
        ),
        score_by_face_width(study.test_faces),
    ]
    inputs = [face.pixels for face in faces[:: len(faces) // 9 + 1]]
    study.images.append(
        EmbeddedImage.from_content("Figure 18: M4's masks", plot_masks(first_seed_models["m4"][0].network, inputs))
    )


def _generate_claim_rows(scores: dict[str, list[BoxAccuracy]]) -> Iterator[list[Cell]]:
    for claim, claimed_ratio, metric, model, baseline in (
        ("the mask: 10% failures of m4 over m1's", 0.5, "over_10_percent", "m4", "m1"),
        ("the distribution: error of m4-distr over m4's", 0.85, "mean_error_of_found", "m4-distr", "m4"),
        ("the distribution: 10% failures of m4-distr over m4's", 0.67, "over_10_percent", "m4-distr", "m4"),
    ):
        model_mean, baseline_mean = (
            float(np.mean([getattr(accuracy, metric)["all"] for accuracy in scores[name]]))
            for name in (model, baseline)
        )
        yield [claim, claimed_ratio, model_mean / baseline_mean if baseline_mean else None]


def _measure_latencies_us(weights: Weights, single_runner: Runner) -> list[float]:
    runners = [single_runner, create_fp32_runner(weights, _BATCH_SIZE), EagerRunner(weights.network)]
    with pin_to_cores(1):
        rounds = [
            [np.median(list(measure_run_seconds(runner, 30))) / runner.batch_size for runner in runners]
            for _ in range(5)
        ]
    return (1e6 * np.median(rounds, axis=0)).tolist()


def score_by_face_width(faces: Sequence[FaceAnnotation]) -> Table:
    """Score the shipped `lowres` and `default` models on the same boxes, at each width in `_FACE_WIDTHS`."""

    def detect_five_points(landmarker: Landmarker, pixels: Pixels) -> list[Points]:
        detections = landmarker.detect(pixels, box=(0, 0, len(pixels), len(pixels)))
        return [to_five_points(xy_to_points(face.points)) for face in detections]

    detectors: list[DetectFunction] = [
        create_detect_function(Landmarker("lowres", "cpu")),
        partial(detect_five_points, Landmarker(backend="cpu")),
    ]
    rows: list[list[Cell]] = []
    for width in _FACE_WIDTHS:
        boxed_faces = extract_boxed_faces(faces, width)
        results = [score_boxes(detect, boxed_faces) for detect in detectors]
        metric_values = [
            (accuracy.mean_error_of_found["all"], accuracy.over_5_percent["all"], accuracy.missed_percent)
            for accuracy in results
        ]
        rows.append([f"{width} px", *metric_values[0], *metric_values[1]])
    columns = [f"{model}: {metric}" for model in ("lowres", "default") for metric in ("error", "% over 5", "% missed")]
    return Table("The shipped models, by the width of the face's box", ["", *columns], rows)
