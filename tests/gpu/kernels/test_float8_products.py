"""8-bit products on this device, beside the same roundings in float64."""

import jax
import numpy as np
import pytest

from jaxshard.kernels.gpu_info import GpuInfo
from jaxshard.kernels.ragged_dot.float8 import FLOAT8_RAGGED_DOT
from jaxshard.kernels.ragged_dot.tiles import RaggedDotSpec
from jaxshard.kernels.requirements import Target
from tests.support import assert_close
from tests.support.float8 import expected_products, products

GPU = GpuInfo.of(jax.devices()[0])
SIZES = [(4096, 2048, 11_008), (333, 896, 100)] if GPU else [(5, 24, 12)]

pytestmark = [
    pytest.mark.wide,
    pytest.mark.skipif(bool(GPU and GPU.capability < (8, 9)), reason="this GPU has no fp8"),
]


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), SIZES)
def test_a_linear_layer(tokens, inputs, outputs):
    random = np.random.default_rng(0)
    shapes = (1, tokens, inputs), (inputs, outputs), (1, tokens, outputs)
    arrays = [random.standard_normal(shape, "f").astype("bfloat16") for shape in shapes]
    assert_close(products(*arrays), expected_products(*arrays), 2**-7)


@pytest.mark.parametrize("name", ["hopper", "triton"] if GPU else ["triton"])
@pytest.mark.parametrize("sizes", [(128, 2048, 768), (64, 2048, 176)] if GPU else [(64, 32, 16)])
def test_the_experts_kernels(name, sizes):
    backend, spec = FLOAT8_RAGGED_DOT[name], RaggedDotSpec("float8_e4m3fn", *sizes)
    if reason := backend.unsupported(Target.of(jax.devices()[0]), spec):
        pytest.skip(reason)
    assert backend.error(jax.devices()[0], spec) < 2**-7
