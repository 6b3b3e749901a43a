PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEER := .venv-peer
DEVICE := .venv-device
# X.Y of the installed CUDA toolkit, which cuda-python must match. Empty if there is none.
CUDA_RELEASE ?= $(shell /usr/local/cuda/bin/nvcc --version 2>/dev/null | sed -n 's/.*release \([0-9.]*\),.*/\1/p')

.PHONY: demo test test-slow lint test-install test-emulated test-binary test-gpu test-cuda test-experiments test-examples binary
.PHONY: bench bench-pupils bench-reflex bench-hard bench-compiler bench-device bench-age bench-gpu

demo: $(VENV)/.all
	$(BIN)/pupilmark demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile

test-slow: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m 'slow and not (gpu or install or binary or emulated or experiments or examples)'

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-install: $(VENV)/.dev
	$(BIN)/pytest -m install

test-emulated: $(VENV)/.dev build/arm/.done
	$(BIN)/pytest -m emulated

test-experiments: $(VENV)/.dev
	$(BIN)/pytest -m experiments

test-examples: $(VENV)/.dev
	$(BIN)/pytest -m examples

test-binary: $(VENV)/.dev binary
	$(BIN)/pytest -m binary

test-gpu: $(DEVICE)/.done
	$(DEVICE)/bin/pytest -m gpu tests/runtime/test_backends.py

test-cuda: $(VENV)/.dev
	$(BIN)/pytest -m gpu tests/hardware/test_cuda.py

binary: $(DEVICE)/.done
	$(DEVICE)/bin/pyinstaller --noconfirm --log-level WARN --workpath build/binary packaging/pupilmark.spec
	$(DEVICE)/bin/python packaging/pack_binary.py dist/pupilmark-unpacked dist/pupilmark

bench: $(VENV)/.all $(PEER)/.done
	$(BIN)/pupilmark bench --frames 1000 --threads 1 --steadiness $(if $(DATA),--data "$(DATA)") \
		$(foreach video,$(VIDEOS),--source "$(video)") $(if $(VIDEOS),--resize) \
		--peer-python $(PEER)/bin/python --peer MediaPipe --peer dlib --peer stock --peer eager \
		--json build/bench.json --html build/bench.html --plot build/bench.png

bench-pupils: $(VENV)/.all $(PEER)/.done
	$(BIN)/python -m pupilmark_bench.studies.pupil_size $(EYES) --peer-python $(PEER)/bin/python

bench-reflex: $(VENV)/.all
	$(BIN)/python -m pupilmark_bench.studies.light_reflex

bench-hard: $(VENV)/.all
	$(BIN)/python -m pupilmark_bench.studies.hard_conditions "$(DATA)" "$(FACELESS)" $(if $(MODEL),--model "$(MODEL)")

bench-compiler: $(VENV)/.all
	$(BIN)/python -m pupilmark_bench.studies.compiler_gains "$(DATA)"

bench-device: $(VENV)/.all
	$(BIN)/python -m pupilmark_bench.studies.device_runs "$(VIDEO)"

bench-age: $(VENV)/.all
	$(BIN)/python -m pupilmark_bench.studies.age "$(FACES)" $(foreach model,$(MODELS),--model "$(model)") \
		$(if $(REFERENCE),--reference "$(REFERENCE)")

bench-gpu: $(DEVICE)/.done
	$(DEVICE)/bin/python -m pupilmark_bench.studies.gpu_engines $(or $(MODELS),default)

$(VENV)/.all $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

# The runtime dependencies, without torch. On a Jetson it uses JetPack's TensorRT and any installed ONNX Runtime.
$(DEVICE)/.done: pyproject.toml
	$(PYTHON) -m venv $(if $(wildcard /etc/nv_tegra_release),--system-site-packages) $(DEVICE)
	$(DEVICE)/bin/pip install --quiet --editable ".[binary]" pytest $(if $(CUDA_RELEASE),"cuda-python==$(CUDA_RELEASE).*")
	$(DEVICE)/bin/pip list 2>/dev/null | grep -q ^onnxruntime || $(DEVICE)/bin/pip install --quiet --editable ".[cpu]"
	touch $@

# dlib's landmark model comes from Debian's package, which is extracted into the environment and not installed.
$(PEER)/.done: Makefile
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install --quiet mediapipe==0.10.21 dlib-bin pupil-detectors==2.0.2
	cd $(PEER) && apt-get download -qq libdlib-data && dpkg-deb --extract libdlib-data_*.deb . && rm libdlib-data_*.deb
	touch $@

build/arm/.done: tests/hardware/emulation/make_arm_root.sh pyproject.toml | $(VENV)/.dev
	bash $< build/arm $(BIN)/pip
	touch $@
