"""Choosing a back end, and refusing bad arguments."""

import sys
import types

import jax
import numpy as np
import pytest

import jaxshard as js
from jaxshard.attention import backends, blockwise
from jaxshard.attention.terms import Settings, Terms
from tests.support import tiny

Q = np.ones((2, 8, 4, 16), "f")


def gpu(capability="9.0", runtime="compile_only_runtime"):
    client = types.SimpleNamespace(runtime_type=runtime)
    return types.SimpleNamespace(platform="gpu", compute_capability=capability, client=client)


def chosen(device, q=Q):
    return backends.choose("auto", device, q, Terms(), Settings(1.0)).__name__.rpartition(".")[2]


def test_auto_goes_by_the_device():
    assert chosen(jax.devices()[0]) == "blockwise"
    assert chosen(gpu()) == "triton"
    assert chosen(gpu("7.5")) == chosen(gpu("gfx942")) == "blockwise"
    assert chosen(gpu(), np.ones((1, 1, 1, 512), "f")) == "blockwise"


def test_auto_goes_on_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxshard.attention.triton", None)
    assert chosen(gpu()) == "blockwise"
    with pytest.raises(ValueError, match="has no Pallas Triton"):
        js.flash_attention(Q, Q, Q, implementation="triton", interpret=True)


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    """Lets `auto` try the kernel here, where its check interprets it."""
    monkeypatch.setattr(backends, "_obstacle", lambda *_, **__: None)
    backends._triton_works.cache_clear()
    yield
    backends._triton_works.cache_clear()


def test_a_sound_kernel_passes_its_check_once_from_inside_a_trace(cpu_as_gpu, recwarn):
    def attend(q):
        return js.flash_attention(q, q, q, interpret=True).sum()

    for _ in range(2):
        assert "pallas_call" in str(jax.make_jaxpr(jax.grad(jax.checkpoint(attend)))(Q))
    assert backends._triton_works.cache_info().misses == 1
    assert not [warning for warning in recwarn if "failed its check" in str(warning.message)]


class WrongGradient:
    forward = staticmethod(blockwise.forward)

    @staticmethod
    def backward(*arguments):
        dq, dk, dv, d_bias = blockwise.backward(*arguments)
        return dq, 1.1 * dk, dv, d_bias


class Crashes:
    @staticmethod
    def forward(*_):
        raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(
    ("kernel", "cause"), [(WrongGradient, "differs"), (Crashes, "shared memory")]
)
def test_a_faulty_kernel_is_replaced_with_a_warning(cpu_as_gpu, monkeypatch, kernel, cause):
    monkeypatch.setattr(backends, "_kernels", lambda _: kernel)
    with pytest.warns(UserWarning, match=f"failed its check.*{cause}.*Using blockwise"):
        assert chosen(jax.devices()[0]) == "blockwise"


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
