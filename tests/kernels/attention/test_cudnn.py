"""What reaches cuDNN: checked with XLA in its place, and compiled for an H100."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshard as js
from jaxshard.kernels.attention import cudnn
from jaxshard.kernels.attention.backends import ATTENTION
from jaxshard.kernels.attention.spec import AttentionSpec
from tests.support import CONTEXT, SHARDED, assert_close, h100, mesh_of, wide
from tests.support.attention import ALL, assert_matches_reference, case

pytestmark = pytest.mark.each_jax

FACTORS = js.FactoredBias(*np.random.default_rng(0).normal(size=(2, 2, 2, 25, 5)).astype("f"))


@pytest.mark.parametrize(
    ("call", "mesh"),
    [
        wide(case(9, 9, 12, features="causal"), None),
        wide(case(5, 9, 8), None),
        (case(9, 9, 12, features="causal window"), None),
        (case(5, 9, 8, features="causal"), None),
        wide(case(12, 12, 8, features="key_mask"), None),
        (case(33, 33, 8, (4, 2), 4, ALL, (1, 4, 33, 33)), SHARDED),
        ((case(25, 25, 8)[0], {"bias": FACTORS, "causal": True}), None),
    ],
)
def test_masks_and_biases(call, mesh):
    arrays = [array.astype("bfloat16") for array in call[0]]
    assert_matches_reference("cudnn", arrays, call[1], mesh=mesh_of(mesh))


@pytest.fixture
def faulty_cudnn(monkeypatch):
    """As on Hopper: with no lengths, half a tile of keys gives NaN for a query with low scores."""
    attend = jax.nn.dot_product_attention

    def faulty(q, k, v, **options):
        out = attend(q, k, v, **options)
        if k.shape[1] % 128 != 64 or "key_value_seq_lengths" in options:
            return out
        scores = jnp.einsum("bqhd,bkd->bqhk", q, k[:, :, 0]).astype("f") * options["scale"]
        return out + (0 * jnp.exp(-jax.nn.logsumexp(scores, 3, keepdims=True))).astype(out.dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", faulty)


PLAIN = AttentionSpec("bfloat16", 16, gqa=True)


@pytest.mark.parametrize("mask", [{}, wide({"causal": True}), wide({"key_mask": True})])
def test_very_low_scores_give_no_nan(mask, faulty_cudnn):
    assert ATTENTION["cudnn"].error(jax.devices()[0], PLAIN._replace(**mask)) < 2**-7


def test_the_self_test_would_see_such_a_nan(faulty_cudnn, monkeypatch):
    monkeypatch.setattr(cudnn, "_lengths", lambda *_: {})
    assert np.isnan(ATTENTION["cudnn"].error(jax.devices()[0], PLAIN))


def mapped_gradient(implementation, **options):
    """Maps the queries along their second axis, but not the keys."""

    def loss(q, k):
        out = js.flash_attention(q, k, k, implementation=implementation, causal=True, **options)
        return out.astype("f").sum()

    return jax.vmap(jax.grad(loss, (0, 1)), (1, None))


def test_under_vmap():
    q, k, *_ = case(12, 12, 8, batch=4, dtype="bfloat16")[0]
    q, k = q.reshape(2, 2, 12, 2, 8), k[:2]
    found = jax.jit(mapped_gradient("cudnn", interpret=True))(q, k)
    assert_close(found, mapped_gradient("reference")(q.astype("f"), k.astype("f")), 2**-7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout_rate": 0.1, "dropout_key": np.zeros(2, "uint32")}, "its dropout"),
        ({"mesh": CONTEXT}, "context axis"),
        ({"interpret": False}, "needs an NVIDIA GPU"),
    ],
)
def test_refusals(options, message):
    q = np.ones((1, 4, 1, 8), "float16")
    options = {"interpret": True} | options | {"mesh": mesh_of(options.get("mesh"))}
    with pytest.raises(ValueError, match=message):
        js.flash_attention(q, q, q, implementation="cudnn", **options)


def compiles(test):
    reason = "its cuDNN compiler wants a device"
    return pytest.mark.h100(
        pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason=reason)(test)
    )


@compiles
@pytest.mark.parametrize(
    ("masks", "kernel"),
    [
        (lambda q: {}, "Softmax"),
        wide(lambda q: {"window": 99}, "Softmax"),
        (lambda q: {"key_mask": q[..., 0, 0] > 0}, "ScaleBiasSoftmax"),
        wide(lambda q: {"segment_ids": (q[..., 0, 0] > 0).astype("i")}, "ScaleBiasSoftmax"),
    ],
)
def test_it_compiles_in_a_pipeline_stage_at_an_odd_length(masks, kernel):
    program = h100.attention_by_stage("cudnn", 257, masks, tensor=2)
    assert f"fmha{kernel}Backward" in program.as_text()
    assert " conditional(" not in program.as_text()  # the host would wait at it
    assert {c.size for c in h100.collectives(program)} <= {257}  # the test's own mask


@compiles
def test_a_long_window_takes_linear_memory_under_any_vmap():
    mesh, length = h100.mesh(), 2**15 + 64
    q, k = (h100.array(mesh, (*rows, length, 1, 64), "bfloat16") for rows in ((1, 2), (1,)))
    program = h100.compiled(mapped_gradient("cudnn", window=4096, mesh=mesh), q, k)
    assert "fmhaSoftmaxBackward" in program.as_text()
    assert h100.temporary_bytes(program) < length**2 / 4
