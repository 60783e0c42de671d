"""The kernels' default tiles fit in registers at the models' real shapes."""

import re

import jax
import pytest

from tests.attention.compile_kernels import SHAPES
from tests.support import run_python

HOPPER = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")


@pytest.mark.h100
@pytest.mark.parametrize("implementation", ["triton", pytest.param("hopper", marks=HOPPER)])
@pytest.mark.slow
def test_no_kernel_spills(implementation):
    log = run_python(
        *("-m", "tests.attention.compile_kernels", implementation),
        MOSAIC_GPU_DUMP_PTXAS="1",
        TF_CPP_MIN_LOG_LEVEL="0",
        TF_CPP_VMODULE="subprocess_compilation=3",
        JAX_COMPILATION_CACHE_DIR=None,
        JAX_DISABLE_MOST_OPTIMIZATIONS=None,
    ).stdout
    pattern = r"Function properties for (?:flash|hopper)_(\w+)\n.*?(\d+) bytes spill stores"
    cases = dict(part.split("\n", 1) for part in log.split("\nCASE ")[1:])
    assert list(cases) == list(SHAPES)
    for name, text in cases.items():
        spilled = dict(re.findall(pattern, text))
        assert len(spilled) >= 3 and set(spilled.values()) == {"0"}, (name, spilled)
