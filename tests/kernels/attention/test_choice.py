"""Choosing a back end, and refusing bad arguments."""

import itertools
import sys
import warnings

import jax
import numpy as np
import pytest

import jaxshard as js
from jaxshard.kernels import selection
from jaxshard.kernels.attention import backends, blockwise, routes, self_test
from jaxshard.kernels.attention.front import checked_masks
from jaxshard.kernels.attention.masks import Settings
from jaxshard.kernels.gpu_info import GpuInfo
from tests.support import assert_close, tiny
from tests.support.machines import Gpu

pytestmark = [pytest.mark.each_jax, pytest.mark.filterwarnings("error::UserWarning")]

Q = np.ones((2, 8, 4, 16), "f")
IDS = np.ones((2, 8), "i")
HAS_MOSAIC = jax.__version_info__ >= (0, 12, 1)


@pytest.fixture(autouse=True)
def first_use():
    for remembered in (selection._failure, selection.warn_once):
        remembered.cache_clear()


@pytest.fixture
def errors(monkeypatch):
    """What each back end's trial finds; by default, nothing wrong."""
    found = {}
    monkeypatch.setattr(self_test, "error", lambda name, *_: found.get(name, 0.0))
    return found


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxshard.kernels.attention.triton", None)


def chosen(device, name="auto", dtype="bfloat16", size=16, dropout=0.0, context=False, **masks):
    q = np.ones((2, 8, 4, size), dtype)
    masks = dict.fromkeys(("causal", "window", "key_mask", "segment_ids", "bias")) | masks
    settings = Settings(1.0, dropout, "gpu", card=GpuInfo.of(device) or GpuInfo())
    call = backends.Call(device, q, q, checked_masks((2, 4, 8, 8), **masks), settings, context)
    return backends.choose(name, call)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ({}, "cudnn"),
        ({"causal": True, "window": 3}, "cudnn"),
        ({"causal": True, "key_mask": IDS}, "triton"),
        ({"size": 256}, "cudnn"),
        ({"window": 3}, "triton"),
        ({"segment_ids": IDS}, "triton"),
        ({"bias": np.ones((1, 8), "f")}, "triton"),
        ({"bias": js.FactoredBias(np.ones((8, 2)), np.ones((8, 4)))}, "triton"),
        ({"dropout": 0.1}, "triton"),
        ({"context": True}, "triton"),
        ({"dtype": "float32"}, "triton"),
    ],
)
def test_auto_takes_cudnn_where_it_needs_no_dense_array(call, expected, errors):
    assert chosen(Gpu(), **call) == expected


def test_auto_goes_by_the_device(errors):
    assert chosen(jax.devices()[0]) == "blockwise"
    assert chosen(Gpu("8.6"), size=256) == "triton"
    assert chosen(Gpu(runtime="compile_only_runtime")) == "triton"


@pytest.mark.parametrize(
    ("device", "call", "message"),
    [
        (Gpu("7.5"), {}, "this GPU has 7.5.*from Ampere on"),
        (Gpu("gfx942"), {}, "needs an NVIDIA GPU"),
        (Gpu(), {"size": 512}, "head sizes up to 256"),
    ],
)
def test_falling_to_blockwise_on_a_gpu_warns_once(device, call, message, errors):
    with pytest.warns(UserWarning, match=f"runs as blockwise XLA.*{message}"):
        assert chosen(device, **call) == "blockwise"
    assert chosen(device, **call) == "blockwise"


@pytest.mark.skipif(not HAS_MOSAIC, reason="needs JAX 0.12.1")
def test_the_order_as_each_fails_its_check(errors, monkeypatch):
    monkeypatch.setattr(selection, "HOPPER_HAS_PASSED", True)
    assert (chosen(Gpu()), chosen(Gpu("10.0"))) == ("hopper", "cudnn")
    order = ["hopper", "cudnn", "triton", "mma", "blockwise"]
    for faulty, following in itertools.pairwise(order):
        errors[faulty] = float("nan")
        with pytest.warns(UserWarning) as caught:
            assert chosen(Gpu()) == following
        assert f"{faulty!r} attention failed its check" in str(caught[0].message)


def test_without_triton_the_nearest_back_end_runs(errors, no_triton):
    with pytest.warns(UserWarning, match="runs as blockwise XLA.*Compute in bfloat16"):
        assert chosen(Gpu(), dtype="float32") == "blockwise"
    nearest = "mma" if HAS_MOSAIC else "blockwise"
    with pytest.warns(UserWarning, match=f"has no Pallas Triton.*runs as '{nearest}'"):
        assert chosen(Gpu(), "triton") == nearest
    assert chosen(Gpu(), "triton") == nearest
    if HAS_MOSAIC:
        assert chosen(Gpu(), key_mask=IDS) == "mma"
    selection.warn_once.cache_clear()
    with pytest.warns(UserWarning, match="runs as 'blockwise'"):
        assert_close(js.flash_attention(Q, Q, Q, implementation="triton", interpret=True), Q)


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    """Lets `auto` try the kernels here, where its check interprets them."""
    monkeypatch.setattr(GpuInfo, "of", lambda _: GpuInfo())


@pytest.mark.parametrize(("dtype", "name"), [("float32", "triton"), ("bfloat16", "cudnn")])
def test_a_sound_kernel_passes_its_check_once_from_inside_a_trace(dtype, name, cpu_as_gpu):
    def attend(q):
        return js.flash_attention(q, q, q, causal=True, interpret=True).sum()

    for _ in range(2):
        program = str(jax.make_jaxpr(jax.grad(jax.checkpoint(attend)))(Q.astype(dtype)))
        assert ("pallas_call" in program, "while" in program) == (name == "triton",) * 2
    assert selection._failure.cache_info().misses == 1


class WrongGradient:
    forward, obstacle = staticmethod(blockwise.forward), staticmethod(lambda *_: None)

    @staticmethod
    def backward(*arguments):
        dq, dk, dv, d_bias = blockwise.backward(*arguments)
        return dq, 1.1 * dk, dv, d_bias


class Crashes(WrongGradient):
    @staticmethod
    def forward(*_):
        raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(
    ("kernel", "cause"), [(WrongGradient, "differs"), (Crashes, "shared memory")]
)
def test_a_faulty_kernel_is_replaced_with_a_warning(cpu_as_gpu, monkeypatch, kernel, cause):
    monkeypatch.setattr(routes, "module", lambda _: kernel)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert chosen(jax.devices()[0], dtype="float32") == "blockwise"
    failure, fall = (str(warning.message) for warning in caught)
    assert "failed its check" in failure and cause in failure and "blockwise XLA" in fall


def test_the_check_has_the_call_s_own_grid_and_so_its_tiles():
    bias = js.FactoredBias(np.ones((1, 1, 8, 64)), np.ones((1, 1, 8, 32)))
    masks = checked_masks((1, 1, 8, 2048), False, None, None, None, bias)
    _, k, _, biases, _ = self_test.Kind.of(Q, Q, masks, Settings(1.0)).arrays()
    assert k.shape[1] == 2048 and [factor.shape[3] for factor in biases.factors] == [64, 32]


def test_a_model_refuses_a_back_end_that_cannot_run():
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        tiny(attention="triton")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"implementation": "triton"}, "needs an NVIDIA GPU"),
        ({"implementation": "flash"}, "Choose from auto"),
        ({"k": Q[:, :, :3], "v": Q[:, :, :3]}, "3 key heads do not divide 4"),
        ({"q": Q[0]}, r"\[batch, length, heads, head_dim\]"),
        ({"v": Q.astype("float16")}, "one floating-point type"),
        ({"key_mask": np.ones((2, 7), bool)}, r"must be \(2, 8\)"),
        ({"bias": np.ones((3, 8, 8), "f")}, "does not broadcast"),
        ({"bias": np.ones((8, 8), bool)}, "jnp.where"),
        (
            {"bias": js.FactoredBias(np.ones((8, 3)), np.ones((8, 3)))},
            "3 by 3 keys, but there are 8",
        ),
        ({"window": 0}, "window=0"),
        ({"dropout_rate": 0.1}, "needs dropout_key"),
        ({"dropout_rate": 1.0}, "not including, 1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        js.flash_attention(**{"q": Q, "k": Q, "v": Q} | arguments)
