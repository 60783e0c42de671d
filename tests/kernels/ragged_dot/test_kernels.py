"""The ragged dot's GPU kernels: interpreted, chosen, and compiled for absent GPUs."""

import functools
import sys

import jax
import numpy as np
import pytest

from jaxshard.kernels import requirements
from jaxshard.kernels.ragged_dot import backends, reference, self_test
from jaxshard.kernels.ragged_dot.backends import RAGGED_DOT
from jaxshard.kernels.ragged_dot.tiles import RaggedDotSpec, Tiles
from jaxshard.planning.hardware import GPUS
from jaxshard.planning.program import Program
from jaxshard.planning.roofline import replay
from tests.support import h100, wide
from tests.support.machines import Gpu
from tests.support.ragged_dot import compiled_products

pytestmark = [
    pytest.mark.each_jax,
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.usefixtures("new_process"),
]

HAS_MOSAIC = jax.__version_info__ >= (0, 12, 1)
needs_mosaic = pytest.mark.skipif(not HAS_MOSAIC, reason="needs JAX 0.12.1")


@pytest.mark.parametrize(
    ("spec", "tolerance"),
    [
        wide(RaggedDotSpec("float16", 128, 176, 256), 2**-11),
        (RaggedDotSpec("float32", 16, 100, 7), 1e-6),
    ],
)
def test_triton_at_ragged_widths(spec, tolerance):
    assert 0 < RAGGED_DOT["triton"].error(jax.devices()[0], spec) < tolerance


@needs_mosaic
@pytest.mark.parametrize(("name", "rows", "inputs"), [("hopper", 128, 120), ("mma", 64, 72)])
def test_mosaic_at_ragged_widths(name, rows, inputs, races):
    spec = RaggedDotSpec("float16", rows, inputs, 24)
    assert 0 < RAGGED_DOT[name].error(jax.devices()[0], spec) < 2**-11
    assert races() == [False] * 3


def test_with_no_tile_used_nothing_is_read():
    backend, height = backends.build("triton", jax.devices()[0], 16)
    rows, kernels = np.full((2 * height, 16), np.nan, "f"), np.full((3, 16, 16), np.nan, "f")
    tiles = Tiles(np.full(2, 2, "i"), np.int32(0))
    found = jax.jit(functools.partial(self_test.products, backend))(rows, rows, kernels, tiles)
    assert not any(np.asarray(array).any() for array in found)


def chosen(device, dtype="bfloat16"):
    backend, _ = backends.choose(device, dtype, 300)
    if backend is None:
        return "loop"
    return next(
        b.name
        for b in RAGGED_DOT.backends
        if not b.import_error() and backends.build(b.name, device, 64)[0] == backend
    )


def test_the_choice_goes_by_the_device(errors):
    assert backends.choose(jax.devices()[0], "bfloat16", 300)[0] is None
    assert chosen(Gpu("8.6")) == chosen(Gpu(), "float32") == "triton"
    with pytest.warns(UserWarning, match="run as an XLA loop.*has 7.5.*from Ampere on"):
        assert chosen(Gpu("7.5")) == "loop"
    assert chosen(Gpu("7.5")) == "loop"


def test_in_training_padding_adds_an_eighth_at_most_on_average(errors):
    for rows in range(256, 4001, 64):
        assert 64 <= backends.choose(Gpu(), "bfloat16", rows)[1] <= rows / 4
    assert backends.choose(Gpu(), "bfloat16", 0)[1] == 16


@needs_mosaic
def test_the_order_as_each_fails_its_self_test(errors, monkeypatch, new_process):
    monkeypatch.setattr(requirements, "HOPPER_HAS_PASSED", True)
    assert (chosen(Gpu()), chosen(Gpu("10.0"))) == ("hopper", "triton")
    for faulty, following in {"hopper": "triton", "triton": "mma", "mma": "loop"}.items():
        errors[faulty] = float("nan")
        new_process()
        with pytest.warns(UserWarning) as caught:
            assert chosen(Gpu()) == following
        assert any(f"{faulty!r} ragged dot failed its self-test" in str(w.message) for w in caught)


def test_without_triton_float32_falls_to_the_loop(errors, monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxshard.kernels.ragged_dot.triton", None)
    with pytest.warns(UserWarning, match="run as an XLA loop.*Compute in bfloat16"):
        assert chosen(Gpu(), "float32") == "loop"


def test_the_self_test_sees_a_kernel_that_fills_unused_tiles(cpu_as_gpu, monkeypatch):
    class Careless:
        kernel_gradient = staticmethod(reference.kernel_gradient)

        def product(self, rows, kernels, tiles, transposed):
            all_used = tiles._replace(used=len(tiles.owners))
            return reference.product(rows, kernels, all_used, transposed=transposed)

    monkeypatch.setattr("jaxshard.kernels.ragged_dot.triton.triton", lambda *_: (Careless(), 16))
    with pytest.warns(UserWarning) as caught:
        assert backends.choose(jax.devices()[0], "float32", 1)[0] is None
    assert "'triton' ragged dot failed its self-test on this cpu (it differs" in str(
        caught[0].message
    )


@pytest.mark.h100
@pytest.mark.parametrize(
    "name", ["triton", pytest.param("hopper", marks=[needs_mosaic, pytest.mark.wide])]
)
def test_the_planner_counts_every_tile(name):
    program = Program(compiled_products(name, "sm_90", 128, 2048, 768, tiles=40).as_text())
    one_flop_a_second = GPUS["h100"]._replace(flops=1)
    flops = replay(program, [], one_flop_a_second, causal=False).compute
    assert flops == pytest.approx(3 * 2 * 40 * 128 * 2048 * 768)


@pytest.mark.h100
def test_float32_honours_the_matmul_precision():
    device = h100.mesh("sm_86").devices.flat[0]
    backend, height = backends.choose(device, "float32", 4000)
    rows, kernels = np.ones((height, 64), "f"), np.ones((1, 64, 64), "f")

    def traced(precision):
        with jax.default_matmul_precision(precision):
            run = jax.make_jaxpr(functools.partial(self_test.products, backend))
            return str(run(rows, rows, kernels, Tiles(np.zeros(1, "i"), np.int32(1))))

    assert (traced("highest").count("HIGHEST, "), traced(None).count("HIGHEST")) == (3, 0)
