"""One suite for every backend: the CPU, TensorRT on a fake GPU, and with `-m gpu`, the real GPU backends."""

import inspect
import json
import logging
import os
import re
import shutil
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from click.testing import CliRunner

from pupilmark import Landmarker, PupilmarkError
from pupilmark.backends import cuda, hardware, selection
from pupilmark.backends.base import MAX_GPU_BATCH_SIZE
from pupilmark.backends.cache import get_cache_directory
from pupilmark.backends.ort import cpu as ort_cpu
from pupilmark.backends.ort.cpu import BoundCpuRunner, OnnxRunner, create_session
from pupilmark.backends.ort.gpu import CudaProviderRunner, OrtCudaBackend
from pupilmark.backends.selection import BACKENDS
from pupilmark.backends.trt.builder import build_engine
from pupilmark.backends.trt.runner import TensorRtRunner
from pupilmark.cli.doctor import doctor
from pupilmark.model import OUTPUT_NAMES, Graph, Model
from pupilmark.verification.drift import measure_drift
from pupilmark.verification.sample_inputs import PORTRAITS, generate_extreme_inputs, generate_sample_inputs
from pupilmark_bench.studies import gpu_engines
from support.cli import get_error_line, invoke_pupilmark, run_pupilmark
from support.paths import PORTRAIT
from support.records import compute_error_percent


@pytest.fixture(params=["cpu", "fake-gpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in list(BACKENDS)[1:])])
def backend(request):
    if request.param == "fake-gpu":
        request.getfixturevalue("fake_gpu")
        return BACKENDS["tensorrt"]
    if reason := BACKENDS[request.param].get_unavailable_reason():
        pytest.skip(reason)
    return BACKENDS[request.param]


@pytest.mark.gpu
def test_gpu_backend_is_available():
    assert [name for name, backend in BACKENDS.items() if not backend.get_unavailable_reason()] != ["cpu"], (
        "see `pupilmark doctor`"
    )


@pytest.mark.parametrize("role", OUTPUT_NAMES)
def test_outputs_match_onnxruntime_when_built_and_when_cached(backend, role):
    graph = Model.open().load_graph(role, backend.variant)
    inputs = list(generate_sample_inputs(graph.input_spec, 24))
    expected = OnnxRunner(graph).run_batched(inputs)
    for load_source in ("built", "cached"):
        with closing(backend.load(graph)) as runner:
            # `measure_drift` requires finite outputs for the extreme inputs.
            outputs = runner.run_batched(inputs + generate_extreme_inputs(graph.input_spec))
        assert measure_drift(role, expected, outputs, graph.schema).get_tolerance_ratio(0.5) <= 1, load_source


def create_sum_graph(batch_dimension, variant="cpu"):
    """Return a search graph for up to 3 rows whose outputs are the maximum and the sum of each row's pixels."""
    import onnx.parser

    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        sums (uint8[{batch_dimension}, 1, 4, 4] pixels)
            => (float[{batch_dimension}, 1, 4] crops, float[{batch_dimension}, 1] score) <int64[2] axes = {{2, 3}}> {{
            values = Cast<to = 1>(pixels)
            crops = ReduceMax<axes = [2], keepdims = 0>(values)
            score = ReduceSum<keepdims = 0>(values, axes)
        }}""")
    return Graph("search", variant, "fp32", (3, 1, 4, 4), model.SerializeToString())


def assert_runs_every_row_count(runner):
    rng = np.random.default_rng(0)
    for row_count in (2, 3, 1, 2, 1, 3):
        pixels = rng.integers(0, 256, (row_count, 1, 4, 4), np.uint8)
        maxima, sums = runner.run(pixels)
        assert maxima.tolist() == pixels.max(axis=2).tolist()
        assert sums.tolist() == pixels.sum(axis=(2, 3)).tolist()


@pytest.mark.parametrize("batch_dimension", [3, "rows"])
@pytest.mark.parametrize("runner_class", [OnnxRunner, BoundCpuRunner])
def test_cpu_runner_returns_one_row_per_input_row(runner_class, batch_dimension):
    assert_runs_every_row_count(runner_class(create_sum_graph(batch_dimension)))


def test_tracking_matches_cpu_detection(backend, landmarker, clip_frames):
    with Landmarker(backend=backend.name) as tracker:
        faces = [tracker.track(frame, index / 30) for index, frame in enumerate(clip_frames[:20])]
    assert compute_error_percent(faces[-1][0].points, landmarker.detect(clip_frames[19])[0].points) < 3


def test_invalid_input_shape_or_dtype_raises(backend):
    with closing(backend.load(Model.open().load_graph("search", backend.variant))) as runner:
        row_shape = runner.input_shape[1:]
        invalid_shapes = [(1, 1, 7, 7), row_shape, (0, *row_shape), (runner.max_batch_size + 1, *row_shape)]
        invalid = [np.zeros(shape, np.uint8) for shape in invalid_shapes] + [np.zeros(runner.input_shape, np.float32)]
        for pixels in invalid:
            with pytest.raises(PupilmarkError, match=rf"expected uint8 \(1( to \d+)?, {str(row_shape)[1:-1]}\)"):
                runner.run(pixels)


def test_graph_of_another_variant_raises(backend):
    with pytest.raises(PupilmarkError, match=f"runs only {backend.variant}"):
        backend.load(Model.open().load_graph("search", "cpu" if backend.variant == "tensorrt" else "tensorrt"))


@pytest.mark.parametrize("name", list(BACKENDS)[1:])
def test_named_backend_never_falls_back(name):
    if not BACKENDS[name].get_unavailable_reason():
        pytest.skip("this machine has it")
    result = invoke_pupilmark("run", PORTRAIT, "--backend", name, status=1)
    assert f"backend {name}:" in get_error_line(result)
    assert not result.stdout


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("name", ["ort-cuda", "ort-tensorrt"])
def test_listed_provider_that_fails_to_start_raises(name, monkeypatch):
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("needs the CPU build of ONNX Runtime")
    monkeypatch.setattr(type(BACKENDS[name]), "get_unavailable_reason", lambda self: None)
    with pytest.raises(PupilmarkError, match="ONNX Runtime"):
        Landmarker(backend=name)


def test_cuda_provider_gets_no_int32_bias(tmp_path, monkeypatch):
    """Applies the optimizers that run before partitioning; CUDA has no DequantizeLinear kernel for int32."""
    import onnx

    session_class = onnxruntime.InferenceSession

    def optimize_on_cpu(content, _options, _providers, **keywords):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
        return session_class(content, options, ["CPUExecutionProvider"], **keywords)

    def count_int32_biases():
        graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "optimized.onnx")).graph
        quantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
        assert quantized
        return sum(len(node.input) > 2 and node.input[2] in quantized for node in graph.node if node.op_type == "Conv")

    content = Model.open().load_graph("landmarks", "tensorrt").content
    optimize_on_cpu(content, None, None)
    assert count_int32_biases() > 0
    monkeypatch.setattr(onnxruntime, "InferenceSession", optimize_on_cpu)
    with pytest.raises(PupilmarkError, match="did not start"):
        create_session(content, providers=[("CUDAExecutionProvider", {})])
    assert count_int32_biases() == 0


def test_unwritable_cache_does_not_abort_auto(tmp_path, monkeypatch, caplog, recwarn):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PUPILMARK_CACHE", str(tmp_path / "file/cache"))
    monkeypatch.setattr(type(BACKENDS["ort-tensorrt"]), "get_unavailable_reason", lambda self: None)
    assert Landmarker().backend in BACKENDS
    assert "set PUPILMARK_CACHE to a writable directory" in caplog.text


@pytest.fixture
def no_home_directory(monkeypatch):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 1_999_999)  # has no passwd entry


def test_configured_cache_needs_no_home_directory(no_home_directory):
    assert get_cache_directory().is_dir()


def test_default_cache_without_a_home_directory_raises(no_home_directory, monkeypatch):
    monkeypatch.delenv("PUPILMARK_CACHE")
    with pytest.raises(PupilmarkError, match="set PUPILMARK_CACHE"):
        get_cache_directory()


@pytest.fixture(scope="module")
def exported_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported") / "model"
    invoke_pupilmark("export", "lowres", "--target", "jetson", "--out", directory)
    return directory


@pytest.fixture
def no_onnxruntime(fake_gpu_module, monkeypatch):
    """The fake GPU keeps its own reference to the module."""
    monkeypatch.setitem(sys.modules, "onnxruntime", None)


def test_tensorrt_runs_without_onnxruntime(fake_gpu, exported_model, portrait, request):
    expected = Landmarker(exported_model, "cpu").detect(portrait, PORTRAITS[0].box)[0].points
    request.getfixturevalue("no_onnxruntime")
    with Landmarker(exported_model) as landmarker:
        assert landmarker.backend == "tensorrt"
        assert np.abs(landmarker.detect(portrait, PORTRAITS[0].box)[0].points - expected).mean() < 2


def test_stored_reference_rejects_an_inaccurate_engine(fake_gpu, exported_model, no_onnxruntime):
    fake_gpu.error_px = 1
    with pytest.raises(PupilmarkError, match="drifts by"):
        Landmarker(exported_model, "tensorrt")


def test_corrupt_reference_error_names_the_file(fake_gpu, exported_model, tmp_path):
    path = shutil.copytree(exported_model, tmp_path / "model") / "landmarks.reference.npz"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(PupilmarkError, match=r"landmarks\.reference\.npz: not the file"):
        Landmarker(path.parent, "tensorrt")


@pytest.fixture
def graph_without_reference():
    return replace(Model.open().load_graph("search", "tensorrt"), reference_crc32=None)


def test_build_without_a_reference_requires_onnxruntime(fake_gpu, graph_without_reference, no_onnxruntime):
    with pytest.raises(PupilmarkError, match="export it again"):
        BACKENDS["tensorrt"].load(graph_without_reference)


def test_cached_engine_without_a_reference_loads_without_onnxruntime(fake_gpu, graph_without_reference, request):
    BACKENDS["tensorrt"].load(graph_without_reference).close()
    request.getfixturevalue("no_onnxruntime")
    BACKENDS["tensorrt"].load(graph_without_reference).close()
    assert fake_gpu.trt.builds == 1


@pytest.mark.parametrize("name", ["auto", "cpu"])
def test_missing_onnxruntime_is_reported_with_its_fix(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(cuda, "has_driver", lambda: False)
    with pytest.raises(PupilmarkError, match=r'pip install "\.\[cpu\]"'):
        Landmarker(backend=name)


def test_importing_the_backends_does_not_import_onnxruntime():
    program = "import sys, pupilmark.landmarker, pupilmark.cli.doctor; print('onnxruntime' in sys.modules)"
    assert run_pupilmark("-c", program, command=sys.executable).stdout == "False\n"


def load_tensorrt_runner(role="search"):
    return BACKENDS["tensorrt"].load(Model.open().load_graph(role, "tensorrt"))


@pytest.fixture(params=[3, "rows"])
def tensorrt_runner(fake_gpu, request):
    """A runner for a three-operator graph, with a fixed batch as earlier releases exported it, or a dynamic one."""
    graph = create_sum_graph(request.param, "tensorrt")
    with closing(TensorRtRunner(fake_gpu.trt, graph, build_engine(fake_gpu.trt, graph))) as runner:
        yield runner


def test_tensorrt_runner_returns_one_row_per_input_row(tensorrt_runner):
    assert_runs_every_row_count(tensorrt_runner)


def test_rows_beyond_the_limit_are_split_into_launches(fake_gpu, tensorrt_runner):
    inputs = [np.full((4, 4), index, np.uint8) for index in range(tensorrt_runner.max_batch_size + 3)]
    fake_gpu.calls.clear()
    _, sums = tensorrt_runner.run_batched(inputs)
    assert sums.ravel().tolist() == [16 * index for index in range(len(inputs))]
    assert fake_gpu.calls["cudaGraphLaunch"] == 2


@pytest.mark.parametrize("tensorrt_runner", ["rows"], indirect=True)
def test_dynamic_batch_is_padded_to_a_power_of_two(fake_gpu, tensorrt_runner):
    for row_count in range(1, MAX_GPU_BATCH_SIZE + 1):
        tensorrt_runner.run(np.zeros((row_count, 1, 4, 4), np.uint8))
    assert {shape[0] for shape in fake_gpu.launched_shapes} == {3, 1, 2, 4, 8, 16, 32, 64}


def test_tensorrt_rtx_compiles_each_shape_before_capture(fake_gpu, fake_gpu_module):
    trt, graph = fake_gpu_module.FakeTensorRt(fake_gpu, "1.7.1", "tensorrt_rtx"), create_sum_graph("rows", "tensorrt")
    TensorRtRunner(trt, graph, build_engine(trt, graph)).close()
    assert hasattr(trt.IRuntimeConfig, *vars(fake_gpu.runtime_config))
    assert list(vars(fake_gpu.runtime_config).values()) == [trt.DynamicShapesKernelSpecializationStrategy.EAGER]


@pytest.fixture
def provider_sessions(monkeypatch):
    """Replace ONNX Runtime's GPU sessions by CPU ones, and return the list of the providers that each asked for."""
    requested = []
    monkeypatch.setattr(
        ort_cpu,
        "create_session",
        lambda content, threads, providers: requested.append(providers) or create_session(content),
    )
    monkeypatch.setattr(OrtCudaBackend, "get_unavailable_reason", lambda self: None)
    return requested


def test_cuda_provider_has_one_session_per_batch_shape(provider_sessions):
    runner = CudaProviderRunner(create_sum_graph("rows", "tensorrt"), 1, [("CUDAExecutionProvider", {})])
    assert_runs_every_row_count(runner)
    for row_count in range(5, 9):
        assert len(runner.run(np.zeros((row_count, 1, 4, 4), np.uint8))[0]) == row_count
    assert len(provider_sessions) == len([1, 2, 3, 8])


def test_tensorrt_provider_gets_the_batch_profile(provider_sessions):
    BACKENDS["ort-tensorrt"].load(Model.open("lowres").load_graph("landmarks", "tensorrt"))
    (_, options), _ = provider_sessions[-1]
    shapes = [options[f"trt_profile_{bound}_shapes"] for bound in ("min", "opt", "max")]
    assert shapes == ["pixels:1x3x20x20", "pixels:1x3x20x20", "pixels:64x3x20x20"]


def test_run_is_one_cuda_graph_launch(fake_gpu):
    with closing(load_tensorrt_runner()) as runner:
        fake_gpu.calls.clear()
        runner.run(np.zeros(runner.input_shape, np.uint8))
        assert fake_gpu.calls == {"cudaGraphLaunch": 1, "cudaStreamSynchronize": 1}
        assert len(fake_gpu.streams) == 1


def test_close_frees_all_gpu_resources(fake_gpu, tensorrt_runner):
    tensorrt_runner.run(np.zeros((1, 1, 4, 4), np.uint8))
    assert fake_gpu.memory
    tensorrt_runner.close()
    assert (fake_gpu.memory, fake_gpu.streams, fake_gpu.graphs) == ({}, {}, {})


def test_run_after_close_raises(tensorrt_runner):
    tensorrt_runner.close()
    with pytest.raises(PupilmarkError, match="closed"):
        tensorrt_runner.run(np.zeros(tensorrt_runner.input_shape, np.uint8))


def test_engine_report_counts_kernels_but_not_copies(fake_gpu):
    result = CliRunner().invoke(gpu_engines.main, ["default", "--network", "search", "--runs", "2"])
    network, precision, _, _, kernel_count, *_, drift_percent = result.output.splitlines()[-1].split()
    assert (network, precision, kernel_count, drift_percent) == ("search", "int8", "1", "0.000")


def test_failed_cuda_graph_capture_falls_back_with_a_warning(fake_gpu, caplog):
    fake_gpu.can_capture = False
    load_tensorrt_runner().close()
    assert "no CUDA graph" in caplog.text
    assert not fake_gpu.calls["cudaGraphLaunch"]


def count_builds_on_load(fake_gpu, role="search"):
    previous_count = fake_gpu.trt.builds
    load_tensorrt_runner(role).close()
    return fake_gpu.trt.builds - previous_count


@pytest.fixture
def cached_engine_path(fake_gpu):
    assert count_builds_on_load(fake_gpu) == 1
    (path,) = get_cache_directory().iterdir()
    return path


def test_cached_engine_is_reused(fake_gpu, cached_engine_path):
    assert count_builds_on_load(fake_gpu) == 0


def test_corrupt_cached_engine_is_replaced(fake_gpu, cached_engine_path, caplog):
    cached_engine_path.write_bytes(cached_engine_path.read_bytes()[:-9])
    assert [count_builds_on_load(fake_gpu), count_builds_on_load(fake_gpu)] == [1, 0]
    assert "checksum mismatch" in caplog.text


def test_cached_engine_that_tensorrt_rejects_is_rebuilt(fake_gpu, cached_engine_path):
    fake_gpu.rejects_plans = 1
    assert count_builds_on_load(fake_gpu) == 1


def test_engine_cache_key_includes_the_graph(fake_gpu, cached_engine_path):
    assert count_builds_on_load(fake_gpu, "landmarks") == 1


def test_engine_cache_key_includes_the_gpu(fake_gpu, cached_engine_path):
    fake_gpu.name = b"Another"
    assert count_builds_on_load(fake_gpu) == 1


def test_engine_cache_key_includes_the_tensorrt_version(fake_gpu, cached_engine_path):
    fake_gpu.trt.__version__ = "11.5.0"
    assert count_builds_on_load(fake_gpu) == 1


@pytest.mark.parametrize(("error_px", "message"), [(1.0, "drifts by"), (np.nan, "NaN")])
def test_inaccurate_engine_is_discarded(fake_gpu, error_px, message):
    fake_gpu.error_px = error_px
    with pytest.raises(PupilmarkError, match=message):
        load_tensorrt_runner("landmarks")
    assert not list(get_cache_directory().iterdir())
    assert not fake_gpu.memory


@pytest.mark.parametrize(("cpu_s", "expected"), [(1e-4, "cpu"), (9e-3, "tensorrt")])
def test_auto_selects_the_fastest_backend_from_one_measurement(fake_gpu, monkeypatch, caplog, cpu_s, expected):
    latencies = iter([[cpu_s], [1e-3]])  # a second measurement would exhaust it
    monkeypatch.setattr(selection, "measure_run_seconds", lambda runner, run_count: next(latencies))
    with caplog.at_level(logging.INFO):
        assert [Landmarker().backend, Landmarker().backend] == [expected, expected]
    assert "tensorrt 1.00 ms" in caplog.text
    assert "when last timed" in caplog.text


def test_auto_skips_a_failing_gpu_backend_with_a_warning(fake_gpu, caplog):
    fake_gpu.error_px = 5
    assert Landmarker().backend == "cpu"
    assert "not using tensorrt" in caplog.text


@pytest.mark.parametrize(
    ("version", "precision", "network_flags", "flags"),
    [
        ("8.6.2", "int8", 1, {"INT8", "PROFILE_SHARING"}),
        ("8.6.2", "fp16", 1, {"FP16", "OBEY_PRECISION_CONSTRAINTS"}),
        ("10.3.0", "int8", 2, set()),
        ("10.13.3", "fp16", 2, set()),
        ("11.4.1", "int8", 0, set()),
    ],
)
def test_builder_flags_match_the_tensorrt_version(
    fake_gpu_module, float_graphs, version, precision, network_flags, flags
):
    from pupilmark_export.passes.convert_fp16 import ConvertFp16Pass
    from pupilmark_export.targets import JETSON_TARGET

    graph, source = Model.open().load_graph("landmarks", "tensorrt"), float_graphs["landmarks"]
    if precision == "fp16":
        graph = source.to_graph(
            ConvertFp16Pass()(source.lower_for_target(JETSON_TARGET).model).model, "tensorrt", "fp16"
        )
    trt = fake_gpu_module.FakeTensorRt(fake_gpu_module.FakeGpu(), version)
    build_engine(trt, graph)
    assert (trt.network_flags, trt.flags) == (network_flags, flags)
    if "FP16" in flags:
        assert "head@0" in trt.pinned
        assert any(name.endswith(".log") for name in trt.pinned)
        assert "up.0.0@0" not in trt.pinned


@pytest.mark.parametrize("import_clause", ["tensorrt_rtx as trt", "tensorrt_lean_libs, tensorrt_lean_bindings as trt"])
def test_fake_tensorrt_matches_the_real_signatures(fake_gpu_module, import_clause):
    methods = [
        (kind.__name__, name, list(inspect.signature(method).parameters))
        for kind in (fake_gpu_module.Runtime, fake_gpu_module.ICudaEngine, fake_gpu_module.IExecutionContext)
        for name, method in vars(kind).items()
        if inspect.isfunction(method) and not name.startswith("_")
    ]
    # Use a subprocess, since one process cannot load two TensorRT libraries.
    docstrings_expression = f"[getattr(getattr(trt, kind), name).__doc__ for kind, name, _ in {methods}]"
    program = f"import json, {import_clause}; print(json.dumps({docstrings_expression}))"
    for (_, name, parameters), doc in zip(
        methods, json.loads(run_pupilmark("-c", program, command=sys.executable).stdout), strict=True
    ):
        required = [re.findall(r"(\w+): [^=]*?(?=, \w+:|$)", line) for line in re.findall(rf"{name}\((.*)\) ->", doc)]
        assert [parameter for parameter in parameters if parameter != "runtime_config"] in required, doc
    assert len(methods) == 9


@pytest.mark.parametrize(
    ("features", "is_missing"),
    [("avx2 fma", True), ("avx2 avx512_vnni", False), ("fp asimd", True), ("asimd asimddp", False)],
)
def test_hardware_name_reports_a_missing_int8_dot_product(features, is_missing, tmp_path, monkeypatch):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(f"model name\t: Some CPU\nflags\t: {features}\n")
    monkeypatch.setattr(hardware, "FILESYSTEM_ROOT", tmp_path)
    name = hardware.get_hardware_name()
    assert name.startswith("Some CPU")
    assert ("no INT8 dot product" in name) == is_missing


@pytest.fixture
def fake_jetson(fake_gpu, tmp_path, monkeypatch):
    files = {
        "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic, EABI: aarch64\n",
        "proc/device-tree/model": "NVIDIA Jetson Orin Nano Developer Kit\0",
        "bin/nvpmodel": "#!/bin/sh\nprintf 'NV Power Mode: 15W\\n0\\n'\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bin/nvpmodel").chmod(0o755)
    monkeypatch.setattr(hardware, "FILESYSTEM_ROOT", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))


def test_doctor_reports_a_working_jetson(fake_jetson, fake_gpu):
    result = CliRunner().invoke(doctor)
    cuda_line = f"12.6, {fake_gpu.name.decode()} (sm_87"
    for expected in ("Orin Nano", "6 (Jetson Linux 36.4.3)", "15W", cuda_line, "tensorrt 11.4.0", "apt install gst"):
        assert expected in result.output
    assert result.output.count("self-test passed") == 2
    assert result.exit_code == 0


def test_doctor_fails_on_an_inaccurate_engine(fake_jetson, fake_gpu):
    fake_gpu.error_px = 30
    assert CliRunner().invoke(doctor).exit_code == 1
