import os

# Two test workers share the cores, so a thread pool per library would oversubscribe them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from pupilmark import Landmarker, read_image
from pupilmark.backends import cuda
from pupilmark.geometry.points import points_to_xy, xy_to_points
from pupilmark.imaging.image_io import write_image
from pupilmark.verification.sample_inputs import PORTRAITS
from pupilmark_bench.synthetic.clips import render_swaying_clip
from pupilmark_dataset.synthesis.eye_renderer import create_pixel_grid, render_eye
from support.label_files import write_pts, write_tem
from support.paths import PORTRAIT
from support.requirements import skip_unless
from support.videos import write_video


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PUPILMARK_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def data_directory():
    directory = os.environ.get("PUPILMARK_DATA")
    skip_unless(directory and Path(directory).is_dir(), "needs the labeled data: set PUPILMARK_DATA")
    return Path(directory)


@pytest.fixture(scope="session")
def portrait():
    return read_image(PORTRAIT)


@pytest.fixture(scope="session")
def landmarker():
    return Landmarker(backend="cpu")


@pytest.fixture(scope="session")
def face(landmarker, portrait):
    return landmarker.detect(portrait)[0]


@pytest.fixture(scope="session")
def clip_frames():
    return render_swaying_clip(50)


@pytest.fixture(scope="session")
def video_path(clip_frames, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "clip.mp4", clip_frames)


@pytest.fixture(scope="session")
def float_graphs():
    """The FP32 graphs of the shipped weights, exported once."""
    from pupilmark_export.pipeline import load_graphs

    return load_graphs()


@pytest.fixture(scope="session")
def labeled_directory(landmarker, tmp_path_factory):
    """Model-labeled crops of the portraits: `pts/` without pupils, and `london/` with them."""
    root, rng = tmp_path_factory.mktemp("labeled"), np.random.default_rng(0)
    for directory, suffix, write in (("pts", ".pts", write_pts), ("london", ".tem", write_tem)):
        (root / directory).mkdir()
        for index in range(10):
            source = PORTRAITS[index % 2]
            image = read_image(source.path)
            crop = source.crop.transform(complex(*rng.normal(0, 0.1, 2)), 2.2 * np.exp(1j * rng.normal(0, 0.15)))
            points = crop.from_image(xy_to_points(landmarker.detect(image)[0].points), 240)
            write_image(root / directory / f"{index:03}.png", crop.extract(image, 240))
            write(root / directory / f"{index:03}{suffix}", points_to_xy(points))
    return root


@pytest.fixture(scope="session")
def close_up_directory(tmp_path_factory):
    """Rendered open eyes with an unoccluded pupil. Even indices are labeled by a mask, and odd ones by ellipses."""
    directory, rng, rows = tmp_path_factory.mktemp("close-ups"), np.random.default_rng(1), []
    eyes = (
        eye
        for eye in iter(lambda: render_eye(rng), None)
        if eye[1].openness > 0.8 and eye[1].visible_pupil_fraction == 1
    )
    for index, (pixels, truth) in zip(range(16), eyes, strict=False):
        write_image(directory / f"{index}.png", pixels)
        if index % 2:
            cells = [
                (
                    ellipse.center.real,
                    ellipse.center.imag,
                    ellipse.major / 2,
                    ellipse.minor / 2,
                    np.degrees(ellipse.radians),
                )
                for ellipse in (truth.pupil, truth.iris)
            ]
            rows.append(",".join([f"{index}.png", *map(str, np.ravel(cells))]))
        else:
            mask = np.abs(truth.pupil.to_unit_circle(create_pixel_grid(*pixels.shape))) < 1
            write_image(directory / f"{index}_pupil.png", mask.astype(np.uint8) * 255)
    header = ",".join(
        ["image", *(f"{part}_{key}" for part in ("pupil", "iris") for key in ("x", "y", "rx", "ry", "deg"))]
    )
    (directory / "ellipses.csv").write_text("\n".join([header, *rows]))
    return directory


@pytest.fixture
def fake_gpu_module():
    skip_unless(find_spec("tensorrt_rtx") and find_spec("cuda"), "needs tensorrt-rtx-cu12 and cuda-bindings")
    from support import fake_gpu

    return fake_gpu


@pytest.fixture
def fake_gpu(fake_gpu_module, monkeypatch):
    gpu = fake_gpu_module.FakeGpu()
    gpu.trt = fake_gpu_module.FakeTensorRt(gpu)
    monkeypatch.setattr(cuda, "has_driver", lambda: True)
    monkeypatch.setattr(cuda, "get_runtime", lambda: gpu)
    monkeypatch.setitem(sys.modules, "tensorrt", gpu.trt)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    return gpu
