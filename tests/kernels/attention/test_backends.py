"""Every back end beside a float64 definition that shares no code with them."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxshard as js
from jaxshard.core import platforms
from jaxshard.kernels.attention.masks import make_masks
from jaxshard.kernels.attention.tiles import live_range, live_tiles
from tests.support import CONTEXT, SHARDED, assert_close, mesh_of, relative_error, wide, wide_but
from tests.support.attention import ALL, case, definition, run

CASES = {
    "plain 196": case(196, 196, 80),
    "everything 257": case(257, 257, 88, (4, 2), features=ALL, bias=(1, 4, 257, 257)),
    "fewer queries": case(70, 300, 16, features="causal segment_ids", bias=(2, 1, 1, 300)),
    "more queries": case(300, 40, 72, features="causal", bias=(2, 2, 300, 40)),
    "two-sided window": case(600, 600, 16, batch=1, features="window"),
    "split groups": case(140, 140, 16, (6, 1), 1, bias=(1, 6, 1, 140)),
    "one query": case(1, 33, 256, features="causal key_mask"),
}


# The other cases use no operation in a kernel that these do not.
ON_EACH_JAX = [("everything 257", "triton"), ("split groups", "triton")]
USUAL = [("everything 257", "reference"), ("more queries", "blockwise"), ("one query", "blockwise")]
USUAL += [("fewer queries", "reference"), ("two-sided window", "reference")]


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        pytest.param(*pair, marks=pytest.mark.each_jax) if pair in ON_EACH_JAX else pair
        for pair in wide_but(
            ON_EACH_JAX + USUAL, itertools.product(CASES, ["reference", "blockwise", "triton"])
        )
    ],
)
def test_output_and_gradients(name, implementation):
    arrays, options = CASES[name]
    found = run(*arrays, implementation=implementation, **options)
    assert_close(found, definition(*arrays, **options), 1e-5)


@pytest.mark.parametrize(
    "features", ["causal window segment_ids", "key_mask", wide("causal"), wide(ALL)]
)
def test_many_tiles_of_which_some_are_unmasked(features, monkeypatch):
    monkeypatch.setattr(platforms, "_CPU", platforms._CPU._replace(attention_side=4))
    arrays, options = case(61, 67, 8, features=features, bias=(1, 2, 61, 67))
    found = run(*arrays, implementation="blockwise", **options)
    assert_close(found, definition(*arrays, **options), 1e-5)


@pytest.mark.wide
@settings(max_examples=6)
@given(
    queries=st.integers(2, 300),
    extra_keys=st.integers(0, 300),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2), (3, 3)]),
    batch=st.integers(1, 3),
    features=st.sets(st.sampled_from(ALL.split())),
)
def test_random_shapes(queries, extra_keys, heads, batch, features):
    arrays, options = case(queries, queries + extra_keys, 8, heads, batch, " ".join(features))
    assert_close(run(*arrays, **options), definition(*arrays, **options), 1e-5)


@pytest.mark.parametrize(
    ("implementation", "dtype"), [("blockwise", "float16"), wide("triton", "bfloat16")]
)
def test_sixteen_bits(implementation, dtype):
    arrays, options = case(130, 130, 64, features="causal", dtype=dtype)
    found = run(*arrays, implementation=implementation, **options)
    assert {array.dtype.name for array in found[:4]} == {dtype}
    assert_close(found, definition(*arrays, **options), float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("implementation", "mesh", "options"),
    [
        ("blockwise", CONTEXT, {"features": ALL}),
        ("blockwise", CONTEXT, {"features": "causal", "bias": (1, 1, 1, 75)}),
        wide("blockwise", "context=4,tensor=2", {"features": ALL}),
        wide("blockwise", "context=3", {"features": "key_mask"}),
        wide("triton", "data=2,context=2", {"features": ALL}),
        wide(
            "blockwise", "data=2,context=2,tensor=2", {"features": "causal", "bias": (1, 1, 1, 75)}
        ),
    ],
)
def test_on_a_mesh(implementation, mesh, options):
    (arrays, options), mesh = case(75, 75, 16, (4, 2), **options), mesh_of(mesh)
    found = run(*arrays, implementation=implementation, mesh=mesh, **options)
    assert_close(found, definition(*arrays, **options), 1e-5)


@pytest.mark.parametrize(
    ("implementation", "grid", "mesh"),
    [
        ("reference", (3, 5), None),
        wide("blockwise", (23, 19), None),
        ("blockwise", (5, 7), CONTEXT),
        wide("blockwise", (5, 7), "data=2,context=2,tensor=2"),
        ("triton", (5, 19), None),
    ],
)
def test_a_factored_bias_equals_its_dense_form(implementation, grid, mesh):
    keys, random = grid[0] * grid[1], np.random.default_rng(1)
    arrays, options = case(keys, keys, 16, (4, 2), features="key_mask")
    rows, columns = (random.normal(size=(2, 4, keys, side)).astype("f") for side in grid)
    rows[:, :, 3, 1] = -np.inf
    dense = np.repeat(rows, grid[1], -1) + np.tile(columns, grid[0])
    *expected, d_dense = definition(*arrays, bias=dense, **options)
    d_dense = d_dense.reshape(2, 4, keys, *grid)
    bias = js.FactoredBias(rows, columns)
    found = run(*arrays, bias=bias, implementation=implementation, mesh=mesh_of(mesh), **options)
    assert_close(found, (*expected, js.FactoredBias(d_dense.sum(-1), d_dense.sum(-2))), 1e-5)


def test_sharded_inputs_stay_on_their_devices():
    mesh = mesh_of(SHARDED)
    sharding = jax.NamedSharding(mesh, jax.P(("data", "fsdp"), None, "tensor"))
    q = jax.device_put(case(8, 8, 16, (4, 4), 4)[0][0], sharding)
    program = jax.jit(lambda q: js.flash_attention(q, q, q, causal=True)).lower(q).compile()
    assert "all-gather" not in program.as_text()
    assert program(q).sharding.is_equivalent_to(sharding, 4)


@pytest.mark.parametrize(("implementation", "mesh"), [("auto", CONTEXT), wide("triton", None)])
def test_dropout_is_the_same_everywhere(implementation, mesh):
    arrays, options = case(70, 70, 16, features="causal")
    options |= {"dropout_rate": 0.3, "dropout_key": jax.random.key(1)}
    expected = run(*arrays, implementation="reference", **options)
    assert relative_error(expected[0], definition(*arrays, causal=True)[0]) > 0.3
    found = run(*arrays, implementation=implementation, mesh=mesh_of(mesh), **options)
    assert_close(found, expected, 1e-5)


def test_dropout_keeps_the_right_share():
    q, v = (
        np.zeros((2, 64, 2, 64), "f"),
        np.tile(np.eye(64, dtype="f")[None, :, None], (2, 1, 2, 1)),
    )
    first, second = (
        np.asarray(js.flash_attention(q, q, v, dropout_rate=0.25, dropout_key=jax.random.key(seed)))
        for seed in (0, 1)
    )
    np.testing.assert_allclose(np.unique(first), [0, 1 / 64 / 0.75], rtol=1e-6)
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.01)
    for a, b in ((first, second), (first[0], first[1]), (first[:, :, 0], first[:, :, 1])):
        assert ((a == 0) & (b == 0)).mean() == pytest.approx(0.25**2, abs=0.01)


@pytest.mark.parametrize("implementation", ["blockwise", wide("triton")])
def test_rows_under_a_huge_negative_bias(implementation):
    arrays, _ = case(20, 20, 16)
    bias = np.zeros((1, 1, 20, 20), "f")
    bias[..., 3, :], bias[..., 4, :], bias[..., 5, :] = -1e9, -np.inf, np.finfo("f").min
    found = run(*arrays, bias=bias, implementation=implementation)
    assert not np.asarray(found[0])[:, 4:6].any()
    assert_close(found, run(*arrays, bias=bias, implementation="reference"), 1e-5)


@pytest.mark.parametrize("scale", [-0.3, wide(0.0)])
def test_a_scale_that_is_not_positive(scale):
    (q, *rest), options = case(9, 9, 16, features="causal")
    out, dq, *others = definition(q * scale * 4, *rest, **options)
    assert_close(run(q, *rest, scale=scale, **options), (out, dq * scale * 4, *others), 1e-5)


def test_float64_is_exact_in_linear_memory_and_has_forward_derivatives():
    arrays, options = case(600, 600, 8, features=ALL, bias=(1, 1, 1, 600), dtype="float64")
    options["bias"] = options["bias"].astype("float64")
    with jax.enable_x64():
        assert_close(run(*arrays, **options), definition(*arrays, **options), 1e-12)
        q, k, v, _ = arrays
        out, slope = jax.jvp(lambda v: js.flash_attention(q, k, v), (v,), (v,))
        assert_close(slope, out, 1e-12)
        program = jax.make_jaxpr(jax.grad(lambda q: js.flash_attention(q, k, v).sum()))(q)
    assert not re.search(r"600,(\d+,)*600|512,(\d+,)*600|\[2,256,2,\d+,\d+,600", str(program))


def test_masked_tiles_are_not_visited():
    def ranges(**options):
        find = jax.jit(lambda: live_range(live_tiles(make_masks(64, 64, **options), 1, (4, 4))))
        return np.stack(find(), -1)[0].tolist()

    assert ranges(causal=True) == [[0, 1], [0, 2], [0, 3], [0, 4]]
    assert ranges(causal=True, window=10) == [[0, 1], [0, 2], [1, 3], [2, 4]]
    assert ranges(causal=True, key_mask=np.arange(64)[None] >= 32) == [
        [0, 0],
        [0, 0],
        [2, 3],
        [2, 4],
    ]
    assert ranges(segment_ids=(np.arange(64)[None] // 32,) * 2) == [[0, 2], [0, 2], [2, 4], [2, 4]]
