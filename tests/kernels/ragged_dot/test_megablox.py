"""The ragged dot's TPU back end: interpreted, and chosen."""

import functools

import jax
import numpy as np
import pytest

from jaxshard.kernels.ragged_dot import backends, self_test
from jaxshard.kernels.ragged_dot.backends import RAGGED_DOT
from jaxshard.kernels.ragged_dot.tiles import RaggedDotSpec, Tiles
from jaxshard.kernels.requirements import Target
from tests.support import wide
from tests.support.machines import Tpu

pytestmark = [pytest.mark.each_jax, pytest.mark.filterwarnings("error::UserWarning")]


@pytest.mark.parametrize(
    "spec", [RaggedDotSpec("float32", 16, 300, 7), wide(RaggedDotSpec("float32", 32, 8, 1100))]
)
def test_at_ragged_widths(spec):
    target = Target.of(jax.devices()[0])
    assert 0 < self_test.error(RAGGED_DOT["megablox"].load(), target, spec) < 1e-6


@pytest.mark.wide
def test_it_passes_its_self_test_in_bfloat16():
    assert 0 < RAGGED_DOT["megablox"].error(jax.devices()[0], RaggedDotSpec("bfloat16", 16)) < 2**-8


@pytest.mark.wide
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("used", [0, 1])
def test_tiles_that_are_not_used_reach_no_result(count, used):
    backend, height = backends.build("megablox", jax.devices()[0], 16)
    is_used = np.arange(count * height)[:, None].repeat(16, 1) < used * height
    rows, kernels = np.where(is_used, np.float32(1), np.nan), np.ones((3, 16, 16), "f")
    tiles = Tiles(np.full(count, 1, "i"), np.int32(used))
    products = jax.jit(functools.partial(self_test.products, backend))
    result, d_rows, d_kernels = products(rows, rows, kernels, tiles)
    np.testing.assert_array_equal([result, d_rows], [16 * is_used] * 2)
    np.testing.assert_array_equal(d_kernels, kernels * [[[0]], [[used * height]], [[0]]])


def test_a_tpu_takes_it_if_it_passes_its_self_test(errors, new_process):
    assert backends.choose(Tpu(), "bfloat16", 4000) == backends.build("megablox", Tpu(), 128)
    with pytest.warns(UserWarning, match="run as an XLA loop.*not float16.*Compute in bfloat16"):
        assert backends.choose(Tpu(), "float16", 4000)[0] is None
    errors["megablox"] = float("nan")
    with pytest.warns(UserWarning) as caught:
        assert backends.choose(Tpu(), "bfloat16", 4000)[0] is None
    assert "'megablox' ragged dot failed its self-test" in str(caught[0].message)
