"""A Gated DeltaNet's state passes over padding, from call to call, and into no other document."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxshard as js
from jaxshard.layers.cache import LayerCache
from jaxshard.planning.collectives import collectives
from jaxshard.planning.program import Program
from tests.support import CONTEXT, SHARDED, UNEVEN, assert_close, mesh_of, shard_shapes, wide

LENGTH = 9
HIDDEN = np.random.default_rng(0).normal(size=(1, LENGTH, 8)).astype("f")
FLAGS = st.lists(st.booleans(), min_size=LENGTH, max_size=LENGTH).map(np.array)
MESHES = [None, wide("context=4"), wide("context=2,tensor=3")]


@functools.cache
def layer(mesh=None, **options):
    sizes = {"key_dim": 4, "value_dim": 3, "num_key_heads": 2}
    init = js.layers.base.Normal(0.5)
    built = js.layers.GatedDeltaNet(
        8, 4, kernel_init=init, mesh=mesh_of(mesh), rngs=nnx.Rngs(0), **sizes, **options
    )
    built.log_rate[...] -= 4  # so that the state remembers
    return built


@jax.jit
def extend(layer, state, hidden, real):
    output = layer(hidden, real, cache=LayerCache(state, None, None, None))
    return output.hidden, output.cache.state


def token_by_token(hidden):
    state, outputs = layer().init_cache(1, 0), [np.zeros((1, 0, 8))]
    for token in np.moveaxis(hidden[:, :, None], 1, 0):
        output, state = extend(layer(), state, token, np.ones((1, 1), bool))
        outputs.append(output)
    return np.concatenate(outputs, 1)


@pytest.mark.parametrize("mesh", MESHES)
@settings(max_examples=25)
@given(first=FLAGS, second=FLAGS)
def test_calls_with_padding_anywhere_continue_each_other(mesh, first, second):
    state, found = layer(mesh).init_cache(1, 0), []
    for real in (first, second):
        poisoned = np.where(real[None, :, None], HIDDEN, np.nan)
        output, state = extend(layer(mesh), state, poisoned, real[None])
        found.append(np.asarray(output)[:, real])
    expected = token_by_token(np.concatenate([HIDDEN[:, first], HIDDEN[:, second]], 1))
    assert_close(np.concatenate(found, 1), expected, 1e-5)


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("length", [1, LENGTH])
def test_a_row_of_padding_leaves_the_state_to_the_bit(mesh, length):
    _, state = extend(layer(mesh), layer(mesh).init_cache(1, 0), HIDDEN, np.ones((1, LENGTH), bool))
    _, after = extend(layer(mesh), state, HIDDEN[:, :length], np.zeros((1, length), bool))
    assert all(array.any() for array in state)
    assert_close(after, state, 0)


packed = jax.jit(lambda layer, real, segments: layer(HIDDEN, real, segment_ids=segments))


@pytest.mark.parametrize("mesh", MESHES)
@settings(max_examples=25)
@given(real=FLAGS, starts=FLAGS)
@example(real=np.ones(LENGTH, bool), starts=np.arange(LENGTH) == 7)
def test_each_document_gives_what_it_gives_alone(mesh, real, starts):
    segments = np.cumsum(starts)
    found = np.asarray(packed(layer(mesh), real[None], segments[None]))[:, real]
    alone = [token_by_token(HIDDEN[:, real & (segments == n)]) for n in np.unique(segments)]
    assert_close(found, np.concatenate(alone, 1), 1e-5)


@pytest.mark.parametrize("mesh", [None, wide(UNEVEN)])
def test_a_cpu_s_loop_over_chunks_gives_what_the_recurrence_does(mesh):
    random = np.random.default_rng(0)
    hidden, real = random.normal(size=(2, 150, 8)).astype("f"), random.random((2, 150)) < 0.8
    real[0, 60:130] = False  # a whole chunk
    segments = np.stack([np.arange(150) // 140, np.arange(150) // 65])

    @jax.jit
    @jax.value_and_grad
    def loss(model):
        return (model(hidden, real, segment_ids=segments) ** 2 * real[..., None]).sum()

    models = layer(mesh), layer(delta_rule="reference")
    assert_close(*(jax.tree.leaves(loss(model)) for model in models))


@pytest.mark.wide
def test_context_ranks_exchange_nothing_that_grows_with_the_length():
    def bytes_sent(length):
        model = layer(CONTEXT)
        hidden = js.shard_batch({"x": np.zeros((2, length, 8), "f")}, model.layout)["x"]

        def loss(model, hidden):
            return (model(model.layout.constrain(hidden, "batch", "length")) ** 2).sum()

        program = Program(jax.jit(jax.grad(loss)).lower(model, hidden).compile().as_text())
        return sum(collective.bytes_sent for collective in collectives(program))

    assert 0 < bytes_sent(256) == bytes_sent(1024)


@pytest.mark.parametrize(
    ("mesh", "history", "matrices"),
    [(SHARDED, (1, 3, 14), (1, 2, 4, 3)), wide(UNEVEN, (4, 3, 14), (4, 2, 4, 3))],
)
def test_a_device_holds_the_state_of_its_rows_and_heads(mesh, history, matrices):
    state = jax.jit(lambda model: model.init_cache(4, 0).pinned(model.layout))(layer(mesh))
    assert list(map(shard_shapes, state)) == [{history}, {matrices}]


@pytest.mark.wide
@pytest.mark.each_jax
def test_the_kernels_inside_a_split_layer():
    def gradient(model):
        return jax.jit(jax.grad(lambda model: (model(HIDDEN) ** 2).sum()))(model)

    split = layer("context=2,tensor=2", delta_rule="triton")
    assert_close(*(jax.tree.leaves(gradient(model)) for model in (split, layer())))


def test_what_a_recurrence_cannot_do_is_refused():
    with pytest.raises(ValueError, match="four axes.*segment_ids"):
        layer()(HIDDEN, np.zeros((1, 1, LENGTH, LENGTH), "f"))
    with pytest.raises(ValueError, match="is_causal"):
        layer()(HIDDEN, causal=False)
    with pytest.raises(ValueError, match="3 key heads cannot serve 4"):
        js.layers.GatedDeltaNet(8, 4, num_key_heads=3, key_dim=2, value_dim=2, rngs=nnx.Rngs(0))
