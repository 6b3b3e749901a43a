"""Activation ranges, and the frames that they are measured on."""

import shutil
import tracemalloc

import numpy as np
import pytest

from pupilmark import PupilmarkError
from pupilmark.imaging.image_io import write_image
from pupilmark.verification.sample_inputs import generate_sample_inputs
from pupilmark_calib.observer import RangeObserver
from pupilmark_export.calibration import measure_ranges
from pupilmark_export.pipeline import ExportOptions, export_model, split_calibration_groups
from pupilmark_export.targets import CPU_TARGET


def measure_upper_bounds(float_graph, method):
    observer = RangeObserver(float_graph.lower_for_target(CPU_TARGET).model, method)
    for network_input in generate_sample_inputs(float_graph.input_spec, 20):
        observer.add(network_input)
    return np.array([high for _, high in observer.compute_ranges().values()])


def export_with_calibration(float_graphs, directory):
    export_model(float_graphs, directory / "model", ExportOptions(calib=str(directory)))


@pytest.mark.parametrize("method", ["percentile", pytest.param("entropy", marks=pytest.mark.slow)])
def test_histogram_method_clips_outliers(float_graphs, method):
    search = float_graphs["search"]
    fractions = measure_upper_bounds(search, method) / measure_upper_bounds(search, "minmax")
    assert 0.3 < fractions.min() < 0.97
    assert fractions.max() <= 1


@pytest.mark.slow
def test_calibration_memory_does_not_grow_with_frame_count(float_graphs, portrait, tmp_path):
    write_image(tmp_path / "0.jpg", portrait[::2, ::2])
    face_graphs, peak_bytes = split_calibration_groups(float_graphs)[0], []
    for frame_count in (32, 320):
        for index in range(1, frame_count):
            shutil.copy(tmp_path / "0.jpg", tmp_path / f"{index}.jpg")
        tracemalloc.start()
        try:
            ranges, _ = measure_ranges(face_graphs, str(tmp_path), "percentile", 1000, hold_out=False)
            peak_bytes.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
        assert ranges.frames == frame_count
    assert peak_bytes[1] < peak_bytes[0] + 2e6  # retaining the network inputs would add 10 MB


def test_calibration_rejects_images_without_faces(float_graphs, tmp_path):
    for seed in range(5):
        write_image(tmp_path / f"{seed}.png", np.random.default_rng(seed).integers(0, 256, (200, 200), np.uint8))
    with pytest.raises(PupilmarkError, match="no face in any of its 5 frames"):
        export_with_calibration(float_graphs, tmp_path)


def test_calibration_rejects_test_set(float_graphs, labeled_directory, tmp_path):
    directory = shutil.copytree(labeled_directory / "pts", tmp_path / "testset")
    with pytest.raises(PupilmarkError, match="only a test set"):
        export_with_calibration(float_graphs, directory)


def test_calibration_rejects_malformed_label_file(float_graphs, labeled_directory, tmp_path):
    shutil.copytree(labeled_directory / "pts", tmp_path / "testset")
    (tmp_path / "testset/000.pts").write_text("1 2\n")
    with pytest.raises(PupilmarkError, match=r"000\.pts"):
        export_with_calibration(float_graphs, tmp_path)
