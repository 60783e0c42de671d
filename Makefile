# Each target builds the environment that it needs. PYTHON picks the interpreter (3.11 or newer).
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
DEMO_EXTRAS := $(shell nvidia-smi -L >/dev/null 2>&1 && echo '[cuda]')

.PHONY: demo test test-latest test-package lint docs

demo: .venv-demo/ready
	.venv-demo/bin/python examples/finetune.py $(ARGS)

test: .venv/ready
	.venv/bin/python $(PYTEST) -m "not package and not slow and ($(ON_THIS_SYSTEM))" $(ARGS)

# The newest JAX, and no PyTorch. The tests marked slow run only here.
test-latest: .venv-latest/ready
	.venv-latest/bin/python $(PYTEST) -m "not package and not oracle and ($(ON_THIS_SYSTEM))" $(ARGS)

# The built wheel with no PyTorch: the notebooks, the examples and every code block in the docs.
test-package: .venv-package/ready
	rm -rf dist
	.venv-package/bin/python -m build --outdir dist . >/dev/null
	.venv-package/bin/pip install --quiet --force-reinstall --no-deps dist/*.whl
	.venv-package/bin/python $(PYTEST) tests/package $(ARGS)

docs: .venv-package/ready
	.venv-package/bin/mkdocs build --strict

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-cache
	.venv/bin/mypy

# $(1): the interpreter; $(2): what pip installs.
define environment
	$(1) -m venv $(@D)
	$(@D)/bin/pip install --quiet --upgrade "pip>=25.1"
	$(@D)/bin/pip install --quiet --no-compile $(2)
endef

define cuda_plugin
	[ "$$(uname)" != Linux ] || $(@D)/bin/pip install --quiet nvidia-cuda-nvcc $(1) \
	  "jax-cuda13-plugin==$$($(@D)/bin/python -c 'import jaxlib; print(jaxlib.__version__)')"
endef

.venv-demo/ready: pyproject.toml
	$(call environment,$(PYTHON),--editable ".$(DEMO_EXTRAS)")
	touch $@

.venv/ready: pyproject.toml
	$(call environment,$(PYTHON),--editable . --group test --group oracle --group lint)
	$(call cuda_plugin,nvidia-cudnn-cu13)
	$(@D)/bin/pip install --quiet --no-compile --no-deps --upgrade --target $(@D)/transformers4 \
	  "transformers==4.57.*" "huggingface_hub<1" "tokenizers==0.22.*"
	touch $@

.venv-latest/ready: pyproject.toml
	$(call environment,$(PYTHON_LATEST),--upgrade jax flax --editable . --group test)
	$(call cuda_plugin,)
	touch $@

.venv-package/ready: pyproject.toml
	$(call environment,$(PYTHON),".[notebooks]" build --group package)
	$(call cuda_plugin,)
	touch $@
