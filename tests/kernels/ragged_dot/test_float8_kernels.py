"""The ragged dot's kernels on 8-bit floats: interpreted, chosen, and as machine code."""

import re

import jax
import numpy as np
import pytest

from jaxshard.kernels import requirements
from jaxshard.kernels.ragged_dot import float8, reference
from jaxshard.kernels.ragged_dot.tiles import RaggedDotSpec, Tiles
from tests.support import relative_error, run_python, wide
from tests.support.machines import Gpu

pytestmark = [pytest.mark.each_jax, pytest.mark.usefixtures("new_process")]

FLOAT8 = "float8_e4m3fn"
needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="needs JAX 0.12.1")
dumps_ptx = pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="JAX hides Triton's PTX")


def test_triton_at_ragged_widths():
    spec = RaggedDotSpec(FLOAT8, 64, 100, 7)
    assert 0 < float8.FLOAT8_RAGGED_DOT["triton"].error(jax.devices()[0], spec) < 2**-8


@needs_mosaic
@pytest.mark.parametrize("rows", [64, wide(128)])
def test_hopper_at_ragged_widths(rows, races):
    spec = RaggedDotSpec(FLOAT8, rows, 200, 24)
    assert 0 < float8.FLOAT8_RAGGED_DOT["hopper"].error(jax.devices()[0], spec) < 2**-8
    assert races() == [False] * 3


def test_an_expert_s_gradient_does_not_underflow_beside_a_larger_one():
    rows, cotangent = np.random.default_rng(0).standard_normal((2, 5, 4, 16), "f")
    cotangent *= np.float32([1, 1, 1e-9, 1e9, 0])[:, None, None]
    tiles = Tiles(jax.numpy.array([0, 0, 1, 3, 3]), jax.numpy.int32(4))
    products = float8.choose(jax.devices()[0], 4, reference, "float32")
    arrays = (array.reshape(20, 16) for array in (rows, cotangent))
    found = products.kernel_gradient(*arrays, tiles, groups=4)
    by_tile = np.einsum("tri,tro->tio", rows, cotangent)
    for group, expected in {0: by_tile[:2].sum(0), 1: by_tile[2], 3: by_tile[3]}.items():
        assert 0.01 < relative_error(found[group], expected) < 0.06
    assert not found[2].any()


def test_a_gpu_that_must_widen_says_that_it_is_slow(errors, monkeypatch):
    def chosen(capability):
        return float8.choose(Gpu(capability), 64, reference, "bfloat16").operand_dtype

    assert chosen("8.9") == jax.numpy.dtype(FLOAT8)
    monkeypatch.setattr(requirements, "HOPPER_HAS_PASSED", False)
    with pytest.warns(UserWarning, match="multiplied in a wider type.*on a Hopper it widens"):
        assert chosen("9.0") == "bfloat16"


@pytest.mark.h100
@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "card"),
    [
        pytest.param("hopper", "sm_90", marks=needs_mosaic),
        pytest.param("triton", "sm_89", marks=dumps_ptx),
        pytest.param("triton", "sm_120", marks=dumps_ptx),
    ],
)
def test_the_tensor_cores_get_8_bits(name, card, tmp_path):
    code = f"""from tests.support.ragged_dot import compiled_products
for sizes in (128, 2048, 768), (64, 2048, 176):
    compiled_products({name!r}, {card!r}, *sizes, {FLOAT8!r})"""
    dumps = {"XLA_FLAGS": f"--xla_dump_to={tmp_path}", "MOSAIC_GPU_DUMP_PTX": "1"}
    printed = run_python("-c", code, JAX_ENABLE_COMPILATION_CACHE="false", **dumps).stdout
    ptx = printed + "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
    instructions = set(re.findall(r"mma(?:_async)?\.sync\S+", ptx))
    assert instructions and all("e4m3.e4m3" in name for name in instructions), instructions
