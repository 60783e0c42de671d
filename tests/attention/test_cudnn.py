"""What reaches cuDNN: checked with XLA in its place, and compiled for an H100."""

import jax
import numpy as np
import pytest

import jaxshard as js
from tests.support import assert_close, h100, mesh_of
from tests.support.attention import ALL, assert_matches_reference, case

pytestmark = pytest.mark.each_jax

FACTORS = js.FactoredBias(*np.random.default_rng(0).normal(size=(2, 2, 2, 25, 5)).astype("f"))


@pytest.mark.parametrize(
    ("call", "mesh"),
    [
        (case(9, 9, 12, features="causal"), None),
        (case(5, 9, 8), None),
        (case(9, 9, 8, features="causal window"), None),
        (case(5, 9, 8, features="causal"), None),
        (case(33, 33, 8, (4, 2), features=ALL, bias=(1, 4, 33, 33)), "data=2,context=1,tensor=2"),
        ((case(25, 25, 8)[0], {"bias": FACTORS, "causal": True}), None),
    ],
)
def test_masks_and_biases(call, mesh):
    arrays = [array.astype("bfloat16") for array in call[0]]
    assert_matches_reference("cudnn", arrays, call[1], mesh=mesh_of(mesh))


@pytest.fixture
def native_calls(monkeypatch):
    """Gets an entry whenever cuDNN's stand-in runs. It must be given no dense array."""
    ran, attend = [], jax.nn.dot_product_attention

    def watched(*arrays, bias=None, mask=None, **options):
        assert bias is None and mask is None
        jax.debug.callback(lambda: ran.append(True))
        return attend(*arrays, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", watched)
    jax.clear_caches()
    yield lambda: jax.effects_barrier() or len(ran)
    jax.clear_caches()


def up_to(*lengths):
    return np.arange(12) < np.array(lengths)[:, None]


def test_windows_and_right_padding_are_native_and_other_key_masks_go_elsewhere(native_calls):
    arrays, _ = case(12, 12, 8, dtype="bfloat16")
    for options, is_native in [
        ({"causal": True, "window": 4}, True),
        ({"key_mask": up_to(12, 1)}, True),
        ({"key_mask": up_to(12, 0)}, False),
        ({"key_mask": up_to(12, 7)[:, ::-1]}, False),
        ({"causal": True, "window": 4, "key_mask": up_to(9, 12)}, True),
        ({"causal": True, "window": 4, "key_mask": up_to(8, 12)}, False),  # the last sees no key
    ]:
        before = native_calls()
        assert_matches_reference("cudnn", arrays, options)
        assert (native_calls() > before) == is_native, options


def mapped_gradient(implementation, **options):
    """Maps the queries along their second axis and the mask along its first, but not the keys."""

    def loss(q, k, mask):
        out = js.flash_attention(q, k, k, key_mask=mask, implementation=implementation, **options)
        return out.astype("f").sum()

    return jax.vmap(jax.grad(loss, (0, 1)), (1, None, 0))


def test_under_vmap_only_one_branch_runs(native_calls):
    q, k, *_ = case(12, 12, 8, batch=4, dtype="bfloat16")[0]
    q, k = q.reshape(2, 2, 12, 2, 8), k[:2]
    for second, calls in ((up_to(3, 9), 1), (~up_to(3, 9), 1)):
        masks = np.stack([up_to(12, 5), second])
        found = jax.jit(mapped_gradient("cudnn", interpret=True))(q, k, masks)
        assert_close(
            found, mapped_gradient("reference")(q.astype("f"), k.astype("f"), masks), 2**-7
        )
        assert native_calls() == calls


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout_rate": 0.1, "dropout_key": np.zeros(2, "uint32")}, "its dropout"),
        ({"mesh": "context=2"}, "context axis"),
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
        (lambda q: {"window": 99, "key_mask": q[..., 0, 0] > 0}, "Softmax"),
        (lambda q: {"segment_ids": (q[..., 0, 0] > 0).astype("i")}, "ScaleBiasSoftmax"),
    ],
)
def test_it_compiles_in_a_pipeline_stage_at_an_odd_length(masks, kernel):
    program = h100.attention_by_stage("cudnn", 257, masks, tensor=2)
    assert f"fmha{kernel}Backward" in program.as_text()
    assert {c.size for c in h100.collectives(program)} <= {257}  # the test's own mask


@compiles
def test_a_long_padded_window_takes_linear_memory_under_any_vmap():
    mesh, length = h100.mesh(), 2**15
    q, k = (h100.array(mesh, (*rows, length, 1, 64), "bfloat16") for rows in ((1, 2), (1,)))
    gradient = mapped_gradient("cudnn", causal=True, window=4096, mesh=mesh)
    program = h100.compiled(gradient, q, k, h100.array(mesh, (2, 1, length), "bool"))
    for kernel in ("fmhaSoftmaxBackward", "flash_key_gradient", " conditional("):
        assert kernel in program.as_text()
    assert h100.temporary_bytes(program) < length**2 / 4
