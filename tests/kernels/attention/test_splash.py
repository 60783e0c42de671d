"""Splash attention: interpreted beside the float64 definition, chosen, and lowered for a TPU."""

import base64
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxshard as js
from jaxshard.kernels.attention import backends, splash
from jaxshard.kernels.attention.flash import attend
from jaxshard.kernels.attention.masks import make_masks
from jaxshard.kernels.attention.spec import AttentionSpec, Settings
from jaxshard.kernels.requirements import Target
from jaxshard.kernels.selection import TOLERANCE
from jaxshard.layers import SoftCap
from jaxshard.layers.positions import order_from
from tests.support import CONTEXT, SHARDED, assert_close, mesh_of, tiny, tpu, wide, wide_but
from tests.support.attention import ALL, case, definition, run
from tests.support.machines import Tpu

pytestmark = [pytest.mark.each_jax, pytest.mark.filterwarnings("error::UserWarning")]

CASES = {
    "everything": case(300, 300, 24, (4, 2), features=ALL),
    "plain": case(196, 196, 80),
    "whole blocks": case(256, 256, 128, (2, 2), 1),
    "causal": case(257, 257, 256, features="causal"),
    "fewer queries": case(70, 300, 16, features="causal segment_ids"),
    "more queries": case(300, 40, 72, features="causal"),
    "two-sided window": case(600, 600, 16, batch=1, features="window"),
    "one query": case(1, 33, 16, features="causal key_mask"),
    "one key": case(9, 1, 16, features="key_mask"),
}


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a few hundred tokens several blocks, and under a window two launches."""
    monkeypatch.setattr(splash, "_BLOCK", 128)
    monkeypatch.setattr(splash, "_WINDOWED_KEYS", 256)
    monkeypatch.setattr(splash, "attend", lambda *a, usual=splash.attend: usual(*a))  # traced anew


@pytest.mark.parametrize("name", wide_but(["everything"], CASES))
def test_output_and_gradients(name, small_blocks):
    arrays, options = CASES[name]
    found, expected = (
        run(*arrays, implementation="splash", **options),
        definition(*arrays, **options),
    )
    if name == "one key":  # its weight is 1 whatever the scores, so their gradients are roundings
        assert max(abs(grad).max() for grad in found[1:3]) < 1e-4
        found, expected = found[::3], expected[::3]
    assert_close(found, expected, 1e-5)


@pytest.mark.wide
@settings(max_examples=5)
@given(
    queries=st.integers(2, 700),
    extra_keys=st.integers(0, 500),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2)]),
    batch=st.integers(1, 3),
    features=st.sets(st.sampled_from(ALL.split()), min_size=1),
)
def test_random_shapes(queries, extra_keys, heads, batch, features):
    arrays, options = case(queries, queries + extra_keys, 8, heads, batch, " ".join(features))
    found = run(*arrays, implementation="splash", **options)
    assert_close(found, definition(*arrays, **options), 1e-5)


@pytest.mark.parametrize(
    ("mesh", "queries", "features"),
    [
        (CONTEXT, 75, "causal key_mask"),
        wide("context=4,tensor=2", 600, ALL),
        wide("context=3", 75, "key_mask"),
        wide(CONTEXT, 40, ALL, id="gathered keys"),
        wide(SHARDED, 75, ALL),
    ],
)
def test_on_a_mesh_with_a_row_of_padding(mesh, queries, features, small_blocks):
    arrays, options = case(queries, max(queries, 75), 16, (4, 2), 4, features)
    options["key_mask"][1] = False
    found = run(*arrays, implementation="splash", mesh=mesh_of(mesh), **options)
    assert_close(found, definition(*arrays, **options), 1e-5)
    assert not any(np.asarray(array)[1].any() for array in found[:4])


@pytest.mark.wide
def test_nothing_but_padding_gives_zeros():
    arrays, _ = case(9, 9, 16)
    found = run(*arrays, implementation="splash", key_mask=np.zeros((2, 9), bool))
    assert not any(np.asarray(array).any() for array in found[:4])


@pytest.mark.wide
@pytest.mark.parametrize("rows", [1, 2])
def test_what_only_layers_ask_for_under_vmap_and_remat(rows, small_blocks):
    """A soft cap, sinks, a traced window over gaps, and tokens that look ahead."""
    (q, k, v, d_out), options = case(300, 300, 16, (4, 2), rows, "key_mask")
    ahead = np.broadcast_to(
        np.maximum(150 - np.arange(300), 0) * (np.arange(300) > 100), (rows, 300)
    )

    @functools.partial(jax.checkpoint, static_argnums=0)
    def attention(name, q, k, v, sinks, window):
        masks = make_masks(300, 300, True, window, order=order_from(options["key_mask"]))
        masks = masks.looking_ahead(ahead)._replace(sinks=sinks.reshape(1, 4, 1, 1))
        return attend(q, k, v, masks, js.Layout(), name, 0.3, 0, True, True, SoftCap(0.7))[0]

    def results(name):
        def of_window(window):
            inputs = (q, k, v, jnp.array([-3, 0.5, 2, 200]))
            out, pull_back = jax.vjp(lambda *a: attention(name, *a, window), *inputs)
            return out, pull_back(d_out)

        return jax.jit(jax.vmap(of_window))(np.array([20, 2**30]))

    assert_close(results("splash"), results("reference"), 1e-5)


def test_masked_blocks_are_neither_run_nor_fetched(small_blocks):
    q = np.ones((1, 512, 1, 8), "f")

    @jax.jit
    def tables():
        launch = splash._Launch.of(q, q, q, make_masks(512, 512, True, 100), Settings(1.0))
        return launch._mask_info(1), launch._mask_info(0)

    by_query, by_key = tables()
    assert by_query.block_mask[0].tolist() == (np.eye(4) + np.eye(4, k=-1)).tolist()
    assert by_query.data_next[0].tolist() == [
        [0, 0, 0, 0],
        [0, 1, 1, 1],
        [1, 1, 2, 2],
        [2, 2, 2, 3],
    ]
    assert by_key.data_next[0].T.tolist() == [
        [0, 1, 1, 1],
        [1, 1, 2, 2],
        [2, 2, 2, 3],
        [3, 3, 3, 3],
    ]


def test_both_ends_of_a_window_fit_in_one_number():
    keys = splash._WINDOWED_KEYS
    sees, ends = splash._ends(make_masks(2, keys, True, 1), keys)
    seen = np.asarray(sees(np.asarray(ends)[0, 0], np.arange(keys)[None]))
    assert np.argwhere(seen).tolist() == [[0, keys - 2], [1, keys - 1]]


@pytest.mark.wide
@pytest.mark.parametrize(
    "spec",
    [
        AttentionSpec("bfloat16", 128, causal=True, gqa=True),
        AttentionSpec("bfloat16", 72, True, True, True, True, score_transform=SoftCap(50)),
    ],
)
def test_it_passes_its_self_test_in_bfloat16(spec):
    assert 0 < backends.ATTENTION["splash"].error(jax.devices()[0], spec) < TOLERANCE / 2


def chosen(device, **call):
    spec = AttentionSpec("bfloat16", 64)._replace(**call)
    return backends.choose("auto", Target.of(device), spec).name


def test_auto_takes_it_on_a_tpu_if_it_passes_its_self_test(errors, new_process):
    call = {"window": True, "key_mask": True, "segments": True, "sinks": True, "head_dim": 72}
    assert chosen(Tpu(), **call, splits_length=True, score_transform=SoftCap(1.0)) == "splash"
    errors["splash"] = 0.1
    with pytest.warns(UserWarning) as caught:
        assert chosen(Tpu()) == "blockwise"
    assert "'splash' attention failed its self-test on this TPU v5 lite" in str(caught[0].message)


@pytest.mark.parametrize(
    ("kind", "call", "message"),
    [
        ("TPU v4", {"bias": "float32"}, "no bias"),
        ("TPU v4", {"grid": (8, 8)}, "no bias"),
        ("TPU v4", {"dropout": True}, "no dropout"),
        ("TPU v4", {"score_transform": jnp.tanh}, "but a SoftCap"),
        ("TPU v4", {"head_dim": 320}, "up to 256"),
        ("TPU v4", {"dtype": "float16"}, r"not float16\). Compute in bfloat16\."),
        ("TPU v3", {}, "kernels need a TPU from v4 on"),
    ],
)
def test_auto_falls_back_for_what_it_lacks(kind, call, message, errors, new_process):
    with pytest.warns(UserWarning, match=f"runs as blockwise XLA.*splash: .*{message}"):
        assert chosen(Tpu(kind), **call) == "blockwise"


def test_a_model_refuses_it_with_no_tpu():
    with pytest.raises(ValueError, match="needs a TPU from v4 on.*this is a cpu"):
        tiny(attention="splash")


@pytest.mark.parametrize(
    ("dtype", "asked", "is_exact"),
    [("bfloat16", "highest", False), wide("float32", "high", True), wide("float32", None, False)],
)
def test_each_kernel_is_launched_once_in_a_precision_that_mosaic_has(dtype, asked, is_exact):
    on = tpu.mesh("data=2")
    q = jax.ShapeDtypeStruct((4, 1100, 2, 72), dtype, sharding=jax.NamedSharding(on, jax.P("data")))
    key_mask = np.arange(1100) < np.array([[1100], [5], [700], [0]])

    def loss(q):
        return js.flash_attention(q, q, q, causal=True, key_mask=key_mask).sum()

    with jax.default_matmul_precision(asked):
        text = tpu.exported(jax.grad(loss), q)
    assert tpu.kernels(text) == tpu.SPLASH and "stablehlo.while" not in text
    bodies = re.findall(r"\\22body\\22: *\\22([^\\]+)", text)
    assert [b"precision<fp32>" in base64.b64decode(body) for body in bodies] == [is_exact] * 3
