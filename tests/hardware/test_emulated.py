"""The CPU INT8 graphs on other processors, emulated by QEMU."""

import os
import shutil
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest

from pupilmark.backends.ort.cpu import OnnxRunner
from pupilmark.model import OUTPUT_NAMES, Model
from pupilmark.verification.drift import DEFAULT_MAX_DRIFT, measure_drift
from pupilmark.verification.sample_inputs import generate_extreme_inputs, generate_sample_inputs
from pupilmark_calib.qdq import QuantizePass
from pupilmark_calib.ranges import CalibrationRanges
from pupilmark_export.targets import CPU_TARGET
from support.cli import get_error_line, run_pupilmark
from support.paths import PORTRAIT, ROOT, SHIPPED_RANGES
from support.records import compute_error_percent, get_record_points, parse_records
from support.requirements import skip_unless

pytestmark = pytest.mark.emulated

ARM_DIRECTORY = ROOT / "build/arm"
ENVIRONMENT = {"PATH": os.environ["PATH"], "OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}


def get_arm_command(root):
    python_path = f"PYTHONPATH={ARM_DIRECTORY}/site:{ROOT}/runtime"
    return [
        "qemu-aarch64-static",
        "-cpu",
        "cortex-a76",
        "-L",
        root,
        "-E",
        python_path,
        ARM_DIRECTORY / "root/usr/bin/python3.11",
    ]


PROCESSORS = {
    "haswell": ["qemu-x86_64-static", "-cpu", "Haswell", sys.executable],
    "cortex-a76": get_arm_command(ARM_DIRECTORY / "root"),
}


def run_emulated_graph(processor, content, inputs, directory):
    qemu, *arguments = PROCESSORS[processor]
    skip_unless(shutil.which(qemu), "needs qemu-user-static")
    (directory / "graph.onnx").write_bytes(content)
    np.save(directory / "inputs.npy", inputs)
    script = ROOT / "tests/hardware/emulation/run_graph.py"
    result = run_pupilmark(
        *arguments, script, "graph.onnx", "inputs.npy", "out.npz", command=qemu, cwd=directory, env=ENVIRONMENT
    )
    assert processor == "haswell" or result.stdout.startswith("1.23.")
    return list(np.load(directory / "out.npz").values())


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("role", OUTPUT_NAMES)
def test_shipped_graph_matches_the_host(processor, role, tmp_path):
    graph = Model.open().load_graph(role, "cpu")
    inputs = list(generate_sample_inputs(graph.input_spec, 6))
    emulated = run_emulated_graph(
        processor, graph.content, inputs + generate_extreme_inputs(graph.input_spec)[:3], tmp_path
    )
    assert (
        measure_drift(role, OnnxRunner(graph).run_batched(inputs), emulated, graph.schema).get_tolerance_ratio(
            DEFAULT_MAX_DRIFT / 4
        )
        <= 1
    )


def test_haswell_saturates_with_eight_bit_weights(float_graphs, tmp_path):
    """Positive control for `test_shipped_graph_matches_the_host`."""
    model, inputs = (
        float_graphs["landmarks"].lower_for_target(CPU_TARGET).model,
        list(generate_sample_inputs(float_graphs["landmarks"].input_spec, 6)),
    )
    QuantizePass(
        CalibrationRanges.load(SHIPPED_RANGES).networks["landmarks"].tensors, replace(CPU_TARGET.qdq, max_weight=127)
    )(model)
    graph = float_graphs["landmarks"].to_graph(model)
    on_arm, on_haswell = (
        run_emulated_graph(processor, graph.content, inputs, tmp_path) for processor in ("cortex-a76", "haswell")
    )
    assert measure_drift("landmarks", on_arm, on_haswell).get_tolerance_ratio(DEFAULT_MAX_DRIFT / 4) > 1


def run_on_agx_orin(root, online_count, *arguments, status=0):
    """Run Arm Python with the /proc and /sys files of 12 cores in clusters of 4, of which `online_count` are online."""
    files = {"kernel_max": 255, "possible": "0-11", "present": "0-11", "online": f"0-{online_count - 1}"}
    for core in range(12):
        files |= {f"cpu{core}/cpufreq/cpuinfo_max_freq": 2201600, f"cpu{core}/cpufreq/cpuinfo_min_freq": 115200}
    for core in range(online_count):
        siblings = f"{core // 4 * 4}-{core // 4 * 4 + 3}"
        topology = {"core_id": core, "physical_package_id": core // 4, "core_siblings_list": siblings}
        files |= {f"cpu{core}/topology/{name}": value for name, value in topology.items()}
    files = {f"sys/devices/system/cpu/{name}": value for name, value in files.items()}
    core_info = (ARM_DIRECTORY / "root/proc/cpuinfo").read_text().split("\n\n")[0].partition("\n")[2]
    files["proc/cpuinfo"] = "\n".join(f"processor\t: {core}\n{core_info}\n" for core in range(online_count))
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")
    for name in ("lib", "usr"):
        (root / name).symlink_to(ARM_DIRECTORY / "root" / name)
    qemu, *options = get_arm_command(root)
    skip_unless(shutil.which(qemu), "needs qemu-user-static")
    return run_pupilmark(*options, *arguments, command=qemu, status=status, cwd=root, env=ENVIRONMENT)


def test_onnxruntime_aborts_with_offline_cores(tmp_path):
    """Positive control for `test_offline_cores_error_names_the_fix`."""
    run_on_agx_orin(tmp_path, 8, "-c", "import onnxruntime", status=-signal.SIGABRT)


def test_offline_cores_error_names_the_fix(tmp_path):
    result = run_on_agx_orin(tmp_path, 8, "-m", "pupilmark", "run", PORTRAIT, status=1)
    assert "(online 0-7, present 0-11)" in get_error_line(result)
    assert "nvpmodel -m" in get_error_line(result)


def test_run_finds_the_face_with_all_cores_online(face, tmp_path):
    (record,) = parse_records(run_on_agx_orin(tmp_path, 12, "-m", "pupilmark", "run", PORTRAIT).stdout)
    assert compute_error_percent(get_record_points(record), face.points) < 0.5
