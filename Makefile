PYTHON ?= python3
BIN := .venv/bin
SCALE := .venv-scale/bin
DEV_EXTRAS := cpu rtx openvino opencv train serve
PYTEST := pytest --numprocesses 2 --dist loadfile
COMMA := ,
DEV_PROJECT := ".[$(subst $() ,$(COMMA),$(DEV_EXTRAS))]"

# The demo's TensorRT depends on the machine. A Jetson has its own, and pip refuses to install one.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| sed -n '1s/^\([0-9]*\)\..*/\1/p')
GPU := $(shell if uname -r | grep -q tegra; then echo jetson; \
	elif [ 0$(DRIVER) -ge 580 ]; then echo cu13; elif [ 0$(DRIVER) -ge 535 ]; then echo cu12; fi)
PACKAGES_jetson := "cuda-bindings>=13,<14" "numba-cuda>=0.30.4" "numpy<2.5"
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

.PHONY: demo test test-quick lint lint-workflows docs reference lock test-scale test-install \
	test-node test-lowest test-newest gpu-check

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
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) --cov --cov-report term --cov-report html:build/coverage

test-quick: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-workflows: .venv-actionlint/bin/actionlint
	PATH="$(CURDIR)/$(<D):$$PATH" actionlint .github/workflows/*.yml

# The manual as a site, in build/site. A broken link or a stale generated page fails it.
docs: .venv/installed
	$(BIN)/python -m manual.reference --check
	$(BIN)/python -m manual.stage build/manual
	$(BIN)/zensical build --clean --strict

reference: .venv/installed
	$(BIN)/python -m manual.reference

# It keeps the pins that still fit. `make lock UPGRADE=--upgrade` moves all to the newest.
lock: .venv/installed
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate $(UPGRADE) \
		--custom-compile-command "make lock" --group dev --group recipes \
		$(addprefix --extra ,$(DEV_EXTRAS)) --no-emit-package opencv-python \
		pyproject.toml -o constraints.txt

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
	OMP_NUM_THREADS=1 .venv-lowest/bin/$(PYTEST) $(LOWEST_TESTS) -k "not compiles"

# On the newest releases, whatever constraints.txt pins.
test-newest:
	rm -rf .venv-newest
	$(call install_dev,.venv-newest)
	OMP_NUM_THREADS=1 .venv-newest/bin/$(PYTEST)

# Uses the Python at hand, with whichever GPU runtimes it has, and installs nothing.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

# Takes the environment's folder, and options for pip. Dependency groups need pip 25.1.
# The recipes' own requirements would put a second OpenCV over ours.
define install_dev
	$(PYTHON) -m venv $1
	$1/bin/python -m pip install --quiet "pip>=25.1"
	$1/bin/pip install --quiet $2 --editable $(DEV_PROJECT) --group dev
	$1/bin/pip install --quiet $2 --no-deps --group recipes
endef

.venv/installed: pyproject.toml constraints.txt
	$(call install_dev,.venv,--constraint constraints.txt)
	touch $@

.venv-actionlint/bin/actionlint:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venv-actionlint" \
		--override-channels --channel conda-forge actionlint shellcheck

# With a GPU the demo has an environment of its own, as .venv is for CUDA 13 and no Jetson.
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
		$(addprefix --extra ,$(DEV_EXTRAS)) -o .venv-lowest/pins.txt
	$(BIN)/uv pip install --quiet --python .venv-lowest --requirement .venv-lowest/pins.txt \
		--editable . pytest pytest-xdist hypothesis scikit-image supervision pycocotools \
		httpx markdown-it-py
	touch $@
