"""Choosing a back end, and refusing bad arguments."""

import itertools
import sys
import warnings

import jax
import numpy as np
import pytest

import jaxshard as js
from jaxshard.kernels import requirements, selection
from jaxshard.kernels.attention import backends, blockwise, self_test, sharded
from jaxshard.kernels.attention.flash import checked_masks
from jaxshard.kernels.attention.ring import Passes
from jaxshard.kernels.attention.spec import AttentionSpec, Settings
from jaxshard.kernels.requirements import Target
from tests.support import tiny, wide
from tests.support.machines import Gpu

pytestmark = [
    pytest.mark.each_jax,
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.usefixtures("new_process"),
]

Q = np.ones((2, 8, 4, 16), "f")
IDS = np.ones((2, 8), "i")
HAS_MOSAIC = jax.__version_info__ >= (0, 12, 1)


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxshard.kernels.attention.triton", None)


def chosen(device, name="auto", dtype="bfloat16", size=16, dropout=0.0, context=False, **masks):
    q = np.ones((2, 8, 4, size), dtype)
    masks = dict.fromkeys(("causal", "window", "key_mask", "segment_ids", "bias")) | masks
    spec = AttentionSpec.of(q, q, checked_masks((2, 4, 8, 8), **masks), Settings(1.0, dropout))
    return backends.choose(name, Target.of(device), spec._replace(splits_length=context)).name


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
def test_the_order_as_each_fails_its_self_test(errors, monkeypatch):
    monkeypatch.setattr(requirements, "HOPPER_HAS_PASSED", True)
    assert (chosen(Gpu()), chosen(Gpu("10.0"))) == ("hopper", "cudnn")
    order = ["hopper", "cudnn", "triton", "mma", "blockwise"]
    for faulty, following in itertools.pairwise(order):
        errors[faulty] = float("nan")
        with pytest.warns(UserWarning) as caught:
            assert chosen(Gpu()) == following
        assert f"{faulty!r} attention failed its self-test" in str(caught[0].message)


def test_without_triton_auto_takes_the_next_back_end(errors, no_triton):
    with pytest.warns(UserWarning, match="runs as blockwise XLA.*Compute in bfloat16"):
        assert chosen(Gpu(), dtype="float32") == "blockwise"
    with pytest.raises(ValueError, match="Cannot use 'triton'.*lacks.*Use 'auto'"):
        chosen(Gpu(), "triton")
    if HAS_MOSAIC:
        assert chosen(Gpu(), key_mask=IDS) == "mma"


@pytest.mark.parametrize(("dtype", "name"), [("float32", "triton"), wide("bfloat16", "cudnn")])
def test_a_correct_kernel_passes_its_self_test_once_from_inside_a_trace(
    dtype, name, cpu_as_gpu, monkeypatch
):
    tested, error = [], selection.Backend.error
    monkeypatch.setattr(
        selection.Backend, "error", lambda self, *a: tested.append(self.name) or error(self, *a)
    )

    def attend(q):
        return js.flash_attention(q, q, q, causal=True, interpret=True).sum()

    for _ in range(2):
        program = str(jax.make_jaxpr(jax.grad(jax.checkpoint(attend)))(Q.astype(dtype)))
        assert ("pallas_call" in program, "while" in program) == (name == "triton",) * 2
    assert tested == [name]


def wrong_gradient(*arguments):
    dq, dk, dv, d_bias = blockwise.backward(*arguments)
    return dq, 1.1 * dk, dv, d_bias


def crash(*_):
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(
    ("backward", "cause"), [(wrong_gradient, "differs"), (crash, "shared memory")]
)
def test_a_faulty_kernel_is_replaced_with_a_warning(cpu_as_gpu, monkeypatch, backward, cause):
    faulty = sharded.tiled(Passes(blockwise.forward, backward))
    monkeypatch.setattr("jaxshard.kernels.attention.triton.attend", faulty)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert chosen(jax.devices()[0], dtype="float32") == "blockwise"
    failure, fall = (str(warning.message) for warning in caught)
    assert "failed its self-test" in failure and cause in failure and "blockwise XLA" in fall


def test_the_self_test_has_the_call_s_own_grid_and_so_its_tiles():
    bias = js.FactoredBias(np.ones((1, 1, 8, 64), "f"), np.ones((1, 1, 8, 32), "float16"))
    masks = checked_masks((1, 1, 8, 2048), False, None, None, None, bias)
    spec = AttentionSpec.of(Q, Q, masks, Settings(1.0))

    def attend(q, k, v, masks, settings, *_):
        assert k.shape[1] == 2048 and AttentionSpec.of(q, k, masks, settings) == spec
        raise InterruptedError

    with pytest.raises(InterruptedError):
        self_test.error(attend, Target.of(jax.devices()[0]), spec)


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
