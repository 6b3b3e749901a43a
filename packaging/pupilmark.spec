# PyInstaller recipe for dist/pupilmark-unpacked: the runtime, `bench`, `eval` and the shipped models.
import re
from importlib.metadata import packages_distributions
from importlib.util import find_spec

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

# The backends import these by name, so PyInstaller cannot see them.
nvidia_modules = [module for name in ("tensorrt", "tensorrt_rtx", "cuda") if find_spec(name) for module in collect_submodules(name)]
# ONNX Runtime's version is read before it is imported. Its distribution's name depends on the build.
distributions = ["pupilmark", *packages_distributions().get("onnxruntime", [])]
metadata = [entry for name in distributions for entry in copy_metadata(name)]
commands = ["pupilmark_bench.evaluation.command", "pupilmark_bench.performance.command"]

analysis = Analysis(
    ["main.py"],
    datas=[*collect_data_files("pupilmark"), *collect_data_files("chardet"), *metadata],
    hiddenimports=[*collect_submodules("pupilmark"), *collect_submodules("chardet"), *commands, "onnxruntime", *nvidia_modules],
    excludes=["torch", "onnx", "scipy", "sympy", "matplotlib", "tkinter", "pytest", "setuptools", "pupilmark_train"],
)
# CUDA, TensorRT and the driver must have matching versions, so the binary loads the system's libraries.
system_library_pattern = re.compile(r"lib(nv|cuda|cublas|cudnn|cudla|cufft|curand)")
libraries = [entry for entry in analysis.binaries if not system_library_pattern.match(entry[0].rpartition("/")[2])]

launcher = EXE(PYZ(analysis.pure), analysis.scripts, exclude_binaries=True, name="pupilmark", upx=False)
COLLECT(launcher, libraries, analysis.datas, name="pupilmark-unpacked", upx=False)
