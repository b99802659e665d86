# `demo`, `test` and `lint` install what they need into .venv. `lib` and `hub` need only Python and nvcc.
# `test-gpu` installs nothing: PYTHON must have torch and the packages of the `test` extra.
PYTHON ?= python3
TORCH ?= torch==2.13.0
JOBS ?= 2
GPU_JOBS ?= 8

VENV := .venv
BIN := $(VENV)/bin
LIBRARY := torch-ext/megablocks/libmegablocks.so
# The install is editable and leaves the compiling to `lib`, which shows its progress and rebuilds what changed.
INSTALL := MEGABLOCKS_NO_CUDA=1 $(BIN)/pip install --quiet --no-compile
# pip leaves bytecode to the first import, which must then be allowed to keep it.
unexport PYTHONDONTWRITEBYTECODE

# The newest transformers lies aside, with those of its needs that .venv cannot meet.
NEWER := $(CURDIR)/$(VENV)/newer-transformers
NEWER_PACKAGES := transformers==5.27.1 kernels==0.19.3 huggingface_hub==2.8.0 httpx2==2.18.4 httpcore2==2.18.4 \
	truststore==0.10.5

# The two ends of the table of versions in docs/install.md. `compat` keeps their environments in COMPAT.
COMPAT ?= $(VENV)/compat
PACKAGES_oldest := torch==2.10.0 transformers==5.17.0 peft==0.20.0 kernels==0.16.2 "numpy<2.4"
PACKAGES_newest := torch==2.14.1 transformers==5.27.1 peft==0.22.0 kernels==0.19.3
OLDEST_CUDA := 12.6
OLDEST_CUDA_HOME ?= $(COMPAT)/cuda-$(OLDEST_CUDA)
# Where we lean on other packages: autograd, torch.compile, FSDP, Triton, the clients and the hub's loader.
CORE_TESTS := tests/test_custom_op.py tests/test_public_api.py \
	tests/functional/test_moe_experts_runtime.py tests/functional/test_route.py tests/grouped_gemm \
	tests/layers/test_compile.py tests/layers/test_moe.py \
	tests/distributed/test_wrappers.py tests/integrations \
	tests/packaging/test_hub.py tests/packaging/test_other_gpus.py tests/packaging/test_peft.py

# Of torchtitan's needs only those that its MoE layer imports. Megatron-Core is 0.21.0 from Python 3.12 on, else 0.16.1.
FRAMEWORKS := "megatron-core<=0.21.0" spmd_types==0.3.1 torch_remat==0.2.2 torch_checkpointing==0.1.1 einops pyyaml

# TRL, with those of its needs that .venv lacks. datasets can hash a table only if pyarrow lies in a `site-packages`.
TRL := trl==1.20.0 datasets==5.2.0 pyarrow==24.0.0 dill==0.4.1 multiprocess==0.70.19 pandas python-dateutil six xxhash \
	requests charset-normalizer aiohttp aiohappyeyeballs aiosignal attrs frozenlist multidict propcache yarl

IN_PLACE := PYTHONPATH=$(CURDIR)/torch-ext$${PYTHONPATH:+:$$PYTHONPATH}

.PHONY: demo test lint lib hub clean compat compat-nvcc compat-triton compat-oldest compat-newest compat-frameworks
.PHONY: compat-trl test-gpu gpu-ready gpu-small gpu-large gpu-memcheck gpu-synccheck

demo: $(VENV)/.base
	if command -v nvidia-smi >/dev/null; then $(BIN)/python -m scripts.build_library; fi
	$(BIN)/python examples/train_lm.py $(ARGS)

# pytest's status 5 says that ARGS selects no test of transformers.
test: $(VENV)/.test $(VENV)/.newer
	$(BIN)/python -m scripts.build_library
	MEGABLOCKS_NEWER_KERNELS=$(NEWER) $(BIN)/python -m pytest -n $(JOBS) $(ARGS)
	PYTHONPATH=$(NEWER) $(BIN)/python -m pytest -n $(JOBS) $(ARGS) -m transformers || [ $$? = 5 ]

lint: $(VENV)/.test
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

# The compiled library, in place. KERNELS="routing primitives" builds only those tables of build.toml.
lib:
	$(PYTHON) -m scripts.build_library $(KERNELS)

# build/<variant>/, for the `kernels` package to load.
hub:
	$(PYTHON) -m scripts.build_hub

clean:
	rm -rf build dist $(LIBRARY)

# A library that is there is used as it is. `make lib test-gpu` brings it up to date first.
test-gpu:
	$(MAKE) --jobs=1 --keep-going gpu-small gpu-large gpu-memcheck gpu-synccheck

# Without a GPU every test would skip, and without the library Triton would pass in its place.
gpu-ready: $(LIBRARY)
	$(IN_PLACE) $(PYTHON) -m scripts.check_gpu

gpu-small: gpu-ready
	$(IN_PLACE) $(PYTHON) -m pytest -n $(GPU_JOBS) -m "gpu and not large" $(ARGS)

gpu-large: gpu-ready
	$(IN_PLACE) $(PYTHON) -m pytest -m large $(ARGS)

# By itself synccheck keeps too little room for the packed GEMM's barriers, and then ends the kernel.
gpu-synccheck: SANITIZER_ARGS += --num-cuda-barriers 4096
gpu-memcheck gpu-synccheck: gpu-%: gpu-ready
	$(IN_PLACE) compute-sanitizer --tool $* --error-exitcode 1 $(SANITIZER_ARGS) $(PYTHON) scripts/memcheck.py

compat:
	$(MAKE) --jobs=1 --keep-going compat-nvcc compat-triton compat-oldest compat-newest compat-frameworks compat-trl

compat-oldest compat-newest: compat-%: $(COMPAT)/%/pyvenv.cfg $(LIBRARY)
	$(COMPAT)/$*/bin/pip install --quiet --no-compile $(PACKAGES_$*) accelerate hypothesis pytest pytest-xdist
	PYTHONPATH=$(CURDIR)/torch-ext $(COMPAT)/$*/bin/python -m pytest -q -n $(JOBS) $(CORE_TESTS) $(ARGS)

compat-frameworks: $(COMPAT)/frameworks/pyvenv.cfg
	$(COMPAT)/frameworks/bin/pip install --quiet --no-compile $(PACKAGES_newest) $(FRAMEWORKS) hypothesis pytest
	$(COMPAT)/frameworks/bin/pip install --quiet --no-compile --no-deps torchtitan==0.4.0
	$(COMPAT)/frameworks/bin/python -m pytest -q tests/frameworks tests/test_docs.py -k frameworks $(ARGS)

compat-trl: $(VENV)/.test
	$(INSTALL) --no-deps --upgrade --target $(COMPAT)/trl/site-packages $(TRL)
	PYTHONPATH=$(COMPAT)/trl/site-packages $(BIN)/python -m pytest -q tests/integrations/test_peft_trainers.py $(ARGS)

# The check disassembles with Triton's tools.
compat-nvcc: $(OLDEST_CUDA_HOME)/bin/nvcc $(COMPAT)/oldest/pyvenv.cfg
	$(COMPAT)/oldest/bin/pip install --quiet --no-compile $(PACKAGES_oldest)
	CUDA_HOME=$(abspath $(OLDEST_CUDA_HOME)) MEGABLOCKS_CUDA_ARCH=9.0 $(COMPAT)/oldest/bin/python -m scripts.check_spills

compat-triton: $(VENV)/.test
	$(BIN)/python -m scripts.check_triton

$(LIBRARY):
	$(PYTHON) -m scripts.build_library

$(COMPAT)/%/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

$(COMPAT)/cuda-%/bin/nvcc:
	micromamba create --yes --quiet --prefix $(abspath $(COMPAT)/cuda-$*) --channel conda-forge cuda-nvcc-impl=$*

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "$(TORCH)" "numpy<2.4" --editable .
	touch $@

# A CUDA build of torch brings its own Triton.
$(VENV)/.test: $(VENV)/.base
	$(INSTALL) --editable ".[test,lint]"
	$(BIN)/python -c "import triton" 2>/dev/null || $(INSTALL) "triton==3.6.0; sys_platform == 'linux'"
	touch $@

$(VENV)/.newer: Makefile | $(VENV)/.base
	rm -rf $(NEWER)
	$(INSTALL) --no-deps --target $(NEWER) $(NEWER_PACKAGES)
	touch $@
