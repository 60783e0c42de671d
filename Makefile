# Each target but test-gpu builds the environment that it needs. PYTHON picks the interpreter (3.11 or newer).
PYTHON ?= python3
PYTHON_LATEST ?= python3.12
PYTEST = -m pytest -n 2 --dist worksteal
ifeq ($(shell uname),Linux)
  ON_THIS_SYSTEM = h100 or not h100
else
  # The CUDA plugin, which compiles for a GPU that is not there, exists for Linux only.
  ON_THIS_SYSTEM = not h100
endif
# Packages are installed uncompiled, so each test process would compile them anew.
unexport PYTHONDONTWRITEBYTECODE

# JAX's build for this machine. CUDA 13 needs driver 580 and compute capability 7.5.
EXTRA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
  | awk -F, '/^[0-9]/ { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5 ? "cuda" : "cuda12"); exit }')
FOR_THIS_MACHINE := --editable ".$(if $(EXTRA),[$(EXTRA)])"
# Another interpreter or extra builds the environment anew.
VARIANT := $(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')-$(EXTRA)

.PHONY: demo test test-latest test-package test-wide test-sample test-gpu test-floors test-uncapped \
  sample-oldest sample-latest sample-package wheel lint docs constraints

demo: .venv-demo/$(VARIANT)
	.venv-demo/bin/python examples/finetune.py $(ARGS)

# The tests of each environment, by their marks. Whatever marks a test has, one of the three takes it.
# .venv has Python 3.11, the oldest supported JAX and PyTorch; the other two have no PyTorch.
IN_OLDEST = not package and (oracle or not slow) and ($(ON_THIS_SYSTEM))
IN_LATEST = not package and not oracle and (each_jax or slow) and ($(ON_THIS_SYSTEM))
IN_PACKAGE = package

test: .venv/ready
	.venv/bin/python $(PYTEST) -m "not wide and $(IN_OLDEST)" $(ARGS)

# What can differ on the newest supported JAX. PyTorch's answers come from .venv.
test-latest: .venv-latest/ready .venv/ready
	.venv-latest/bin/python $(PYTEST) -m "not wide and $(IN_LATEST)" $(ARGS)

# The built wheel: the notebooks, the examples and every code block in the docs.
test-package: wheel
	.venv-package/bin/python $(PYTEST) tests/package -m "not wide and $(IN_PACKAGE)" $(ARGS)

wheel: .venv-package/ready
	rm -rf dist
	.venv-package/bin/python -m build --no-isolation --outdir dist . >/dev/null
	.venv-package/bin/pip install --quiet --force-reinstall --no-deps dist/*.whl

# pytest exits with 5 when it selects nothing, as ARGS="-k name" may in some of the environments.
OR_NONE_SELECTED = || [ $$? = 5 ]

# All that the three targets above leave out. Run it before a release, and after a large change.
test-wide: .venv/ready .venv-latest/ready wheel
	.venv/bin/python $(PYTEST) -m "wide and $(IN_OLDEST)" $(ARGS) $(OR_NONE_SELECTED)
	.venv-latest/bin/python $(PYTEST) -m "wide and $(IN_LATEST)" $(ARGS) $(OR_NONE_SELECTED)
	.venv-package/bin/python $(PYTEST) tests/package -m "wide and $(IN_PACKAGE)" $(ARGS) $(OR_NONE_SELECTED)

# A sample of test-wide. The environments run side by side, and start no test after SAMPLE_SECONDS.
SEED ?= $(shell git rev-parse --short=12 HEAD 2>/dev/null || echo 0)
SAMPLE_SECONDS ?= 30
SAMPLE = -m pytest --sample-seed=$(SEED) --sample-seconds=$(SAMPLE_SECONDS) --verbose
test-sample: .venv/ready .venv-latest/ready .venv-package/ready
	@echo "To repeat this sample: make test-sample SEED=$(SEED)"
	$(MAKE) --jobs=3 --keep-going sample-oldest sample-latest sample-package

sample-oldest:
	.venv/bin/python $(SAMPLE) -m "wide and not minutes and $(IN_OLDEST)" $(ARGS) $(OR_NONE_SELECTED)

sample-latest:
	.venv-latest/bin/python $(SAMPLE) -m "wide and not minutes and $(IN_LATEST)" $(ARGS) $(OR_NONE_SELECTED)

sample-package: wheel
	.venv-package/bin/python $(SAMPLE) tests/package -m "wide and not minutes and $(IN_PACKAGE)" $(ARGS) $(OR_NONE_SELECTED)

# With the Python that is there, and no network. Run it again to go on where it stopped.
OUT ?= out/gpu
test-gpu:
	$(PYTHON) -m benchmarks.gpu --out "$(OUT)" $(ARGS)

# The oldest release of each dependency that pyproject.toml allows. Run it after changing a floor.
FLOOR_TESTS = tests/gpu tests/tools/test_commands.py tests/checkpointing/test_checkpoints.py \
  tests/training/test_jit.py tests/data/test_chats.py tests/io/test_load.py \
  tests/io/test_hub.py tests/core/test_images.py
test-floors:
	$(PYTHON) -m venv --clear .venv-floors
	.venv-floors/bin/pip install --quiet uv
	.venv-floors/bin/uv pip compile pyproject.toml --quiet --resolution lowest-direct \
	  --python .venv-floors/bin/python --output-file .venv-floors/floors.txt
	.venv-floors/bin/pip install --quiet --upgrade pip
	.venv-floors/bin/pip install --quiet --no-compile -c .venv-floors/floors.txt --editable . --group test
	.venv-floors/bin/python $(PYTEST) -m "not oracle and not h100" $(FLOOR_TESTS) $(ARGS)

# The newest release of everything, past the caps in pyproject.toml. Run it before raising them.
test-uncapped: .venv/ready
	$(PYTHON_LATEST) -m venv --clear --upgrade-deps .venv-uncapped
	.venv-uncapped/bin/pip install --quiet --editable . --group test --group compiler
	.venv-uncapped/bin/pip install --quiet --upgrade jax flax orbax-checkpoint --group compiler
	.venv-uncapped/bin/python $(PYTEST) -m "not package and not oracle and ($(ON_THIS_SYSTEM))" $(ARGS)

docs: .venv-package/ready
	.venv-package/bin/mkdocs build --strict

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-cache
	.venv/bin/mypy

# Renews constraints.txt, for every Python and system. The tpu extra needs no line: JAX pins libtpu.
constraints:
	$(PYTHON) -m venv --clear .venv-uv
	.venv-uv/bin/pip install --quiet uv
	.venv-uv/bin/uv pip compile pyproject.toml --quiet --upgrade --universal --python-version 3.11 \
	  --extra cuda --extra cuda12 --extra notebooks \
	  --group package --group oracle --group lint --group compiler --group cudnn \
	  --no-annotate --custom-compile-command "make constraints" --output-file constraints.txt

PINS = pyproject.toml constraints.txt
INSTALL = $(@D)/bin/pip install --quiet --no-compile -c constraints.txt --build-constraint constraints.txt

# $(1): the interpreter; $(2): what pip installs.
define environment
	$(1) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --upgrade -c constraints.txt pip
	$(INSTALL) $(2)
endef

.venv-demo/$(VARIANT): $(PINS)
	$(call environment,$(PYTHON),$(FOR_THIS_MACHINE))
	touch $@

.venv/ready: $(PINS)
	$(call environment,$(PYTHON),--editable . --group test --group oracle --group lint --group compiler --group cudnn)
	$(@D)/bin/pip install --quiet --no-compile --no-deps --target $(@D)/transformers4 \
	  transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
	touch $@

.venv-latest/ready: $(PINS)
	$(call environment,$(PYTHON_LATEST),--editable . --group test --group compiler)
	touch $@

.venv-package/ready: $(PINS)
	$(call environment,$(PYTHON),".[notebooks]" --group package --group compiler)
	touch $@
