"""Shared parts of the experiments: resumable training runs, FP32 models for scoring, and the report."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from pupilmark.backends import hardware
from pupilmark.backends.base import Runner
from pupilmark.backends.ort.cpu import BoundCpuRunner
from pupilmark.inference.face_detector import SingleStageDetector, TwoStageDetector
from pupilmark.inference.tasks import run_task
from pupilmark.model import Model
from pupilmark.utils.tables import Cell, Table, format_tables
from pupilmark_bench.evaluation.accuracy import DetectFunction
from pupilmark_bench.html_report import EmbeddedImage
from pupilmark_dataset.labels import FaceAnnotation
from pupilmark_export.float_graph import FloatGraph
from pupilmark_train.data.training_data import TrainingData
from pupilmark_train.engine.trainer import Trainer
from pupilmark_train.recipe import Recipe
from pupilmark_train.weights import TrainingProgress, Weights, load_weights


class StudyReport(msgspec.Struct):
    format_version: int
    hardware: str
    tables: list[Table]

    def format_lines(self) -> Iterator[str]:
        return format_tables(self.tables)


@dataclass
class Study:
    data: TrainingData
    tests: dict[str, list[FaceAnnotation]]
    out: Path
    tables: list[Table] = field(default_factory=list)
    images: list[EmbeddedImage] = field(default_factory=list)
    _runs: list[list[Cell]] = field(default_factory=list)

    @property
    def test_faces(self) -> list[FaceAnnotation]:
        return [face for faces in self.tests.values() for face in faces]

    def train(self, recipe: Recipe, name: str, minutes: float | None = None) -> Weights:
        """Train or resume `recipe` in the subdirectory `name`, and return its weights.

        `minutes` limits the training thread's CPU time, so that other processes cannot bias a comparison.
        """
        trainer = Trainer(recipe, self.data, self.out / name, minutes, clock=time.thread_time)
        progress: TrainingProgress = trainer.load_finished_progress() or trainer.run()
        parameters = sum(tensor.numel() for tensor in trainer.network.parameters())
        self._runs.append([name, parameters, progress.step, progress.seconds / 60, progress.validation_error])
        return load_weights(trainer.directory.weights_path)

    def create_report(self) -> StudyReport:
        title = f"Training, on {len(self.data.faces)} faces with those for validation"
        runs = Table(title, ["", "parameters", "steps", "minutes", "validation"], self._runs)
        return StudyReport(1, hardware.get_hardware_name(), [*self.tables, runs])


def create_fp32_runner(weights: Weights, batch_size: int = 1) -> Runner:
    """Compile `weights` to an FP32 graph and load it on the CPU."""
    return BoundCpuRunner(FloatGraph(weights, batch_size).to_cpu_graph())


def create_fp32_detector(runner: Runner, max_faces: int = 10) -> DetectFunction:
    face_detector: TwoStageDetector | SingleStageDetector = SingleStageDetector(runner)
    if runner.input_spec.traits.uses_search:
        face_detector = TwoStageDetector(runner, BoundCpuRunner(Model.open().load_graph("search", "cpu")))
    return lambda image: [prediction.points for prediction in run_task(face_detector.detect(image, None, max_faces))]
