"""Each back end of the ragged dot that this device has, beside NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxshard.kernels.ragged_dot import backends, reference, self_test
from jaxshard.kernels.ragged_dot.backends import RAGGED_DOT
from jaxshard.kernels.ragged_dot.tiles import RaggedDotSpec, Tiles
from jaxshard.kernels.requirements import Target
from tests.support import assert_close

ON_GPU = jax.default_backend() == "gpu"
SPECS = [RaggedDotSpec("bfloat16", 16, 100, 7)]
if ON_GPU:
    SPECS += [
        RaggedDotSpec("bfloat16", 128, 2048, 768),
        RaggedDotSpec("bfloat16", 128, 2048, 176),
        RaggedDotSpec("bfloat16", 64, 2048, 1408),
        RaggedDotSpec("float16", 64, 96, 352),
        RaggedDotSpec("bfloat16", 32, 3584, 2560),
        RaggedDotSpec("float32", 128, 512, 176),
    ]

pytestmark = pytest.mark.parametrize(
    "name", [b.name for b in RAGGED_DOT.backends if b.platform == "gpu"] if ON_GPU else ["triton"]
)


def device_for(name, dtype):
    if reason := RAGGED_DOT[name].unsupported(
        Target.of(jax.devices()[0]), RaggedDotSpec(dtype, 16)
    ):
        pytest.skip(reason)
    return jax.devices()[0]


@pytest.mark.wide
@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_the_product_and_its_gradients(name, spec):
    tolerance = 1e-5 if spec.dtype == "float32" else jnp.finfo(spec.dtype).eps
    assert RAGGED_DOT[name].error(device_for(name, spec.dtype), spec) < tolerance


def test_a_full_gpu_gives_the_same_bits_twice(name):
    """A race shows when many blocks run at once, and moves from run to run."""
    backend, height = backends.build(name, device_for(name, "bfloat16"), 128)
    (count, width), random = (500, 768) if ON_GPU else (3, 16), np.random.default_rng(0)
    tiles = Tiles(np.sort(random.integers(0, 16, count, "i")), np.int32(count - 1))
    shapes = [(count * height, width)] * 2 + [(16, width, width)]
    arrays = [random.normal(size=shape).astype("bfloat16") for shape in shapes]
    run = jax.jit(functools.partial(self_test.products, backend))
    assert_close(
        run(*arrays, tiles),
        jax.jit(self_test.products, static_argnums=0)(reference, *arrays, tiles),
        2**-7,
    )
    assert_close(run(*arrays, tiles), run(*arrays, tiles), 0)
