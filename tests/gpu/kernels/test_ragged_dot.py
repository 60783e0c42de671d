"""Each back end of the grouped product that this device has, beside NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxshard.kernels.ragged_dot import backends, reference, routes, self_test
from jaxshard.kernels.ragged_dot.tiles import Tiles
from tests.support import assert_close

ON_GPU = jax.default_backend() == "gpu"
KINDS = [self_test.Kind("bfloat16", 16, 100, 7)]
if ON_GPU:
    KINDS += [
        self_test.Kind("bfloat16", 128, 2048, 768),
        self_test.Kind("bfloat16", 128, 2048, 176),
        self_test.Kind("bfloat16", 64, 2048, 1408),
        self_test.Kind("float16", 64, 96, 352),
        self_test.Kind("bfloat16", 32, 3584, 2560),
        self_test.Kind("float32", 128, 512, 176),
    ]

pytestmark = pytest.mark.parametrize("name", backends.GPU_ORDER if ON_GPU else ["triton"])


def device_for(name, dtype):
    if obstacle := backends.obstacle(name, jax.devices()[0], dtype):
        pytest.skip(obstacle)
    return jax.devices()[0]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_the_product_and_its_gradients(name, kind):
    tolerance = 1e-5 if kind.dtype == "float32" else jnp.finfo(kind.dtype).eps
    assert self_test.error(name, device_for(name, kind.dtype), kind) < tolerance


def test_a_full_card_gives_the_same_bits_twice(name):
    """A race shows when many blocks run at once, and moves from run to run."""
    backend, height = routes.route(name, device_for(name, "bfloat16"), 128)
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
