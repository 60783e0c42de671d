"""Sums, extras and a layer's own state, in every way that a stack can run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxshard as js
from tests.support import VOCAB, assert_close, config_for, loss_and_grads, mesh_of, text_batch
from tests.support.own_family import GatedConfig, GatedLayer

BATCH = text_batch(length=6)
SIZES = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
CONFIG = GatedConfig(vocab_size=VOCAB, num_hidden_layers=3, initializer_range=0.3, **SIZES)


def gated(mesh=None, penalty=0.5, **options):
    config = GatedConfig(**CONFIG.to_dict() | {"penalty": penalty})
    return js.from_config(config, mesh=mesh_of(mesh), rngs=nnx.Rngs(0), **options)


@functools.cache
def by_hand():
    """From a model with no penalty, and the hidden states that it shows."""

    def loss(model):
        output = model(**BATCH, output_hidden_states=True)
        gains = jnp.stack([layer.gain[...] for layer in model.get_stack()])
        read = jnp.stack(output.hidden_states[:-1]) * gains[:, None, None]
        total = output.loss_sum + 0.5 * (read**2).sum()
        return total / output.loss_count, (read > 0).sum((0, 1, 2))

    (value, signs), grads = nnx.jit(nnx.value_and_grad(loss, has_aux=True))(gated(penalty=0.0))
    return value, signs, js.state_dict(grads)


@pytest.mark.parametrize(
    ("mesh", "loading", "options"),
    [
        ("data=2", {"remat": True}, {"microbatches": 2}),
        ("pipeline=2", {}, {"microbatches": 2, "schedule": "gpipe"}),
        pytest.param("data=2,pipeline=2,tensor=2", {}, {"microbatches": 4}, marks=pytest.mark.slow),
        ("pipeline=2", {"pipeline_chunks": 2}, {"microbatches": 4, "schedule": "interleaved"}),
    ],
)
def test_sums_reach_the_loss_and_its_gradients(mesh, loading, options):
    def loss_fn(output, _):
        return output.loss_sum, output.loss_count, output.sums["signs"]

    model = gated(mesh, **loading)
    (loss, signs), grads = js.value_and_grad(model, BATCH, loss_fn=loss_fn, has_aux=True, **options)
    assert_close((loss, signs, js.state_dict(grads)), by_hand())


class Seen(nnx.Variable):
    pass


class Counting(nnx.Module):
    """Keeps a running total of what it reads, and returns this call's."""

    def __init__(self, rngs):
        self.seen = Seen(jnp.zeros(()))

    def __call__(self, hidden):
        self.seen[...] += hidden.sum()
        return hidden + 1, hidden.sum()


@pytest.mark.each_jax
@pytest.mark.parametrize(
    ("mesh", "chunks", "remat"),
    [(None, 1, True), ("pipeline=2", 1, False), ("pipeline=2", 2, True)],
)
def test_state_and_scalar_extras(mesh, chunks, remat):
    layout = js.Layout.of(mesh_of(mesh), pipeline_chunks=chunks)
    stack = js.layers.LayerStack(Counting, 3, mesh=layout, remat=remat, rngs=nnx.Rngs(0))
    for _ in range(2):
        extras = stack.run(np.ones((4, 2, 2), "f")).extras
    assert list(map(float, extras)) == [16, 32, 48]
    assert [float(layer.seen[...]) for layer in stack] == [32, 64, 96]


@pytest.mark.parametrize("mesh", [None, "pipeline=2"])
def test_flax_s_random_state_moves_on(mesh):
    def layer(rngs):
        return nnx.Dropout(0.5, rngs=rngs)

    stack = js.layers.LayerStack(layer, 2, mesh=mesh_of(mesh), rngs=nnx.Rngs(0))
    first, second = (stack(np.ones((4, 4, 8), "f")) for _ in range(2))
    assert (first != second).any() and (first[0] != first[1]).any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_state_that_a_call_makes_is_kept():
    class Sowing(Counting):
        def __call__(self, hidden):
            self.sow(nnx.Intermediate, "mean", hidden.mean())
            return hidden + 1

    stack = js.layers.LayerStack(Sowing, 2, rngs=nnx.Rngs(0))
    stack(np.ones((1, 2, 2), "f"))
    assert jax.tree.leaves(nnx.state(stack, nnx.Intermediate)) == [1, 2]


def test_what_microbatches_cannot_join_is_refused():
    class Wide(Counting):
        def __call__(self, hidden):
            return hidden, hidden.sum((0, 1))

    stack = js.layers.LayerStack(Wide, 2, mesh=mesh_of("pipeline=2"), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="Return it in a js.layers.Sums"):
        stack(np.ones((4, 2, 3), "f"))


class CountingMLP(js.layers.MLP):
    def __init__(self, **options):
        super().__init__(8, 8, **options)
        self.seen = Seen(jnp.zeros(()))

    def __call__(self, x):
        self.seen[...] += len(x)
        return super().__call__(x), js.layers.Sums(rows=len(x))


def test_a_block_hands_on_its_mlp_s_sums_and_state_when_it_recomputes():
    def block(rngs):
        norms = {name: js.layers.RMSNorm(8, rngs=rngs) for name in ("attention_norm", "mlp_norm")}
        parts = {"attention": js.layers.Attention(8, 2, rngs=rngs), "mlp": CountingMLP(rngs=rngs)}
        return js.layers.TransformerBlock(**norms, **parts, rngs=rngs)

    stack = js.layers.LayerStack(block, 2, remat="mlp", rngs=nnx.Rngs(0))
    output, sums = stack.run_with_sums(np.ones((3, 5, 8), "f"), output_attentions=True)
    assert sums == {"rows": 6} and output.extras[1].shape == (3, 2, 5, 5)
    assert [layer.mlp.seen[...] for layer in stack] == [3, 3]


class Watching(js.GPT2LMHeadModel):
    def __init__(self, config, **options):
        super().__init__(config, **options)
        self.rows = nnx.BatchStat(jnp.zeros(()))

    def finish(self, hidden):
        self.rows[...] += len(hidden)
        return super().finish(hidden)


@pytest.mark.parametrize("mesh", ["data=2", "pipeline=2"])
def test_a_subclass_keeps_its_batch_statistics(mesh):
    config = config_for("GPT2LMHeadModel")
    model = js.from_config(config, cls=Watching, mesh=mesh_of(mesh), rngs=nnx.Rngs(0))
    js.value_and_grad(model, BATCH, microbatches=2)
    assert model.rows[...] == 8
    model(BATCH["input_ids"], rngs=jax.random.key(0))
    model(BATCH["input_ids"], cache=model.init_cache(8, 6))
    assert model.rows[...] == 24


class Drifting(GatedLayer):
    """Its result depends on state that each call changes, so a recomputation must not see it."""

    def __init__(self, config, **options):
        super().__init__(config, **options)
        self.seen = Seen(jnp.zeros(()))

    def __call__(self, hidden, *args, **inputs):
        self.seen[...] += 1
        return super().__call__(hidden * (1 + 0.1 * self.seen[...]), *args, **inputs)


def drifting(mesh=None, **options):
    model = gated(mesh, **options)
    for index in range(3):
        model.get_stack()[index] = Drifting(model.config, **model.options(nnx.Rngs(index)))
    return model


@pytest.mark.parametrize("options", [{}, {"pipeline_chunks": 2, "scan_layers": True}], ids=str)
def test_1f1b_carries_state(options, monkeypatch):
    expected = loss_and_grads(drifting(), BATCH, microbatches=4)
    monkeypatch.delattr("jaxshard.stack.layer_stack.run_gpipe")
    model = drifting("data=2,pipeline=2", **options)
    assert_close(loss_and_grads(model, BATCH, microbatches=4), expected)
    assert [layer.seen[...] for layer in model.get_stack()] == [4] * 3


def test_decoding_carries_state_and_sums():
    model, ids = drifting(), BATCH["input_ids"]
    output = model(ids, cache=model.init_cache(8, 6))
    assert_close(output.sums, drifting()(ids).sums)
    tokens = js.generate(model, ids[:1], max_new_tokens=3, eos_token_id=None, output_log_probs=True)
    assert model.get_stack()[0].seen[...] == 1  # generate works on a copy
    cache, new, log_probs = model.init_cache(1, 8), ids[:1], []
    for token in tokens.sequences[0, 6:]:
        output = model(new, cache=cache)
        log_probs.append(jax.nn.log_softmax(output.logits[0, -1])[token])
        cache, new = output.cache, token[None, None]
    assert_close(tokens.log_probs[0], np.array(log_probs))
