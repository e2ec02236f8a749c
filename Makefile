PYTHON ?= python3
BIN := .venv/bin
SCALE := .venv-scale/bin

# The demo's TensorRT depends on the machine. A Jetson has its own, and pip refuses to install one.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| sed -n '1s/^\([0-9]*\)\..*/\1/p')
GPU := $(shell if uname -r | grep -q tegra; then echo jetson; \
	elif [ 0$(DRIVER) -ge 580 ]; then echo cu13; elif [ 0$(DRIVER) -ge 535 ]; then echo cu12; fi)
PACKAGES_jetson := "cuda-bindings>=13,<14" "numba-cuda>=0.30.4"
PACKAGES_cu13 := "tensorrt-cu13>=10.13"
# Later releases of PyTorch are for CUDA 13.
PACKAGES_cu12 := "tensorrt-cu12>=10.3" "torch<2.11"
EXTRAS_cu13 := ,resize-cu13
EXTRAS_cu12 := ,resize-cu12
DEMO_ENV := .venv$(GPU:%=-%)
DEMO := $(DEMO_ENV)/bin/yolo-deploy
SAMPLES = $$($(DEMO_ENV)/bin/python -c "import skimage; print(skimage.data_dir)")
PHOTO = $(SAMPLES)/astronaut.png
CHECKPOINT := yolo_deploy/bundled/*.safetensors

# Between them, these tests touch every dependency.
LOWEST_TESTS := tests/spec tests/images tests/video tests/datasets tests/graph tests/test_files.py \
	tests/cli/test_predict*.py tests/cli/test_saving.py \
	tests/runner/test_stream.py tests/passes/test_winograd*.py tests/passes/test_onnx_file.py \
	tests/export/test_tuning*.py tests/networks/test_weights.py \
	tests/comparing/test_report.py tests/cli/test_conventions.py tests/measure/test_bench.py \
	tests/service

.PHONY: demo test test-quick lint test-scale test-install test-node test-lowest gpu-check

# The engine is timed if it could be run. PyPI's PyTorch is not built for every Jetson's GPU.
demo: $(DEMO_ENV)/installed
	rm -rf demo
	$(DEMO) export -o demo/model.onnx --images "$(PHOTO)"
	$(DEMO) optimize demo/model.onnx -o demo/fast.onnx
	$(DEMO) predict demo/fast.onnx "$(PHOTO)" --save demo
	$(DEMO) bench $(CHECKPOINT) demo/model.onnx demo/fast.onnx --device cpu
	$(DEMO) export demo/model.onnx -o demo/model.engine --images "$(PHOTO)"
	grep -q '"parity": null' demo/model.engine.json \
		|| $(DEMO) bench $(if $(filter cu%,$(GPU)),$(CHECKPOINT)) demo/model.engine
	$(DEMO) compare demo/model.onnx demo/fast.onnx --images "$(SAMPLES)/*.png" \
		--conf 0.05 --report demo/report.html

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-quick: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Triton and Ray start only in a network namespace that has nothing but loopback.
test-scale: .venv/installed .venv-scale/installed
	$(BIN)/yolo-deploy export -o build/scale.onnx
	MODEL=build/scale.onnx PATH="$$PATH:/usr/sbin" unshare --map-root-user --net sh -c \
		'ip link set lo up && $(SCALE)/pytest --confcutdir tests/scale -o addopts= tests/scale'

test-install: .venv/installed
	tests/install.sh $(BIN)/python

test-node: .venv/installed
	cd runtimes/node && npm install --silent
	$(BIN)/pytest tests/recipes/test_node.py

# On the oldest releases that pyproject.toml allows.
test-lowest: .venv-lowest/installed
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest --numprocesses 2 --dist loadfile $(LOWEST_TESTS) \
		-k "not compiles"

# Uses the Python at hand, with whichever GPU runtimes it has, and installs nothing.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
# For a recipe's test. Its own requirements would put a second OpenCV over ours.
	$(BIN)/pip install --quiet --no-deps trackers pydeprecate
	touch $@

# With a GPU the demo has an environment of its own, as the dev extra is for CUDA 13 and no Jetson.
.venv-cu13/installed .venv-cu12/installed .venv-jetson/installed: .venv-%/installed: pyproject.toml
	$(PYTHON) -m venv $(if $(filter jetson,$*),--system-site-packages) $(@D)
	$(@D)/bin/pip install --quiet --editable ".[export,cpu,openvino$(EXTRAS_$*)]" scikit-image \
		$(PACKAGES_$*)
	touch $@

.venv-scale/installed: pyproject.toml tests/scale/requirements.txt
	$(PYTHON) -m venv .venv-scale
	$(SCALE)/pip install --quiet --editable ".[cpu]" --requirement tests/scale/requirements.txt
	touch $@

.venv-lowest/installed: pyproject.toml .venv/installed
	$(PYTHON) -m venv --clear --without-pip .venv-lowest
	$(BIN)/uv pip compile --quiet --resolution lowest-direct pyproject.toml \
		$(addprefix --extra ,cpu rtx openvino opencv train serve) -o .venv-lowest/pins.txt
	$(BIN)/uv pip install --quiet --python .venv-lowest --requirement .venv-lowest/pins.txt \
		--editable . pytest pytest-xdist hypothesis scikit-image supervision pycocotools \
		httpx markdown-it-py
	touch $@
