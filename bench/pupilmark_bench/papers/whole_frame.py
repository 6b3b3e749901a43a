"""The CNN + SpatialModel paper's tables 1 and 2, and its figures."""

import math

import numpy as np

from pupilmark.utils.tables import Cell, Table
from pupilmark_bench.evaluation.accuracy import (
    PAPER_LANDMARKS,
    SCORE_COLUMNS,
    LandmarkScores,
    match_detections,
    score_matches,
)
from pupilmark_bench.evaluation.accuracy_page import plot_error_curves
from pupilmark_bench.html_report import EmbeddedImage
from pupilmark_bench.papers.figures import plot_network_figures
from pupilmark_bench.papers.study import Study, create_fp32_detector, create_fp32_runner
from pupilmark_train.recipe import load_recipe


def run_experiment(study: Study, minutes: float | None, epochs: int | None, seeds: int) -> None:
    recipe = load_recipe("paper")
    weights = study.train(recipe.with_training(epochs=epochs) if epochs else recipe, "paper", minutes)
    detect = create_fp32_detector(create_fp32_runner(weights))
    scores_by_name: dict[str, LandmarkScores] = {}
    for name, faces in study.tests.items():
        scores_by_name[name] = accuracy = score_matches(match_detections(detect, faces), max_faces=1)
        if "helen" in accuracy.subsets:
            scores_by_name[f"{name}: helen"] = accuracy.subsets["helen"]
    pck: list[list[Cell]] = [
        [name, *map(scores.pck_percent.get, PAPER_LANDMARKS)] for name, scores in scores_by_name.items()
    ]
    errors: list[list[Cell]] = [
        [name, *scores.row, _average_landmark_p90(scores)] for name, scores in scores_by_name.items()
    ]
    study.tables += [
        Table("Table 1: PCKp, % within a tenth of the pupil distance", ["", *PAPER_LANDMARKS], pck, digits=1),
        Table(
            "Table 2: errors in % of the pupil distance",
            ["", *SCORE_COLUMNS, "90th percentile of those points"],
            errors,
        ),
    ]
    figures = plot_network_figures(weights) | {"Figure 6: error curves": plot_error_curves(scores_by_name)}
    study.images += [EmbeddedImage.from_content(title, figure) for title, figure in figures.items()]


def _average_landmark_p90(scores: LandmarkScores) -> float:
    values = [scores.landmark_p90_error[name] for name in PAPER_LANDMARKS if name in scores.landmark_p90_error]
    return float(np.mean(values)) if values else math.nan
