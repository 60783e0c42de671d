"""Sums, extras and a layer's own state, in every way that a stack can run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval

import jaxshard as js
from jaxshard.layers.casts import add_decoding_casts
from jaxshard.models.samples import sample_batch
from jaxshard.training.one_f_one_b.branches import OLDEST_JAX
from tests.support import (
    PIPELINED,
    VOCAB,
    assert_close,
    config_for,
    loss_and_grads,
    mesh_of,
    text_batch,
    tiny,
    wide,
)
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
        (PIPELINED, {}, {"microbatches": 4}),
        wide("data=2", {"remat": True}, {"microbatches": 2}),
        wide("pipeline=2", {}, {"microbatches": 2, "schedule": "gpipe"}),
        wide("pipeline=2", {"pipeline_chunks": 2}, {"microbatches": 4, "schedule": "interleaved"}),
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
    [(None, 1, True), wide("pipeline=2", 1, False), (PIPELINED, 2, True)],
)
def test_state_and_scalar_extras(mesh, chunks, remat):
    layout = js.Layout.of(mesh_of(mesh), pipeline_chunks=chunks)
    stack = js.layers.LayerStack(Counting, 3, mesh=layout, remat=remat, rngs=nnx.Rngs(0))
    for _ in range(2):
        extras = stack.run(np.ones((4, 2, 2), "f")).extras
    assert list(map(float, extras)) == [16, 32, 48]
    assert [float(layer.seen[...]) for layer in stack] == [32, 64, 96]


@pytest.mark.parametrize("mesh", [None, PIPELINED])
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

    stack = js.layers.LayerStack(Wide, 2, mesh=mesh_of(PIPELINED), rngs=nnx.Rngs(0))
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


@pytest.mark.parametrize("mesh", [None, wide("data=2"), wide(PIPELINED)])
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


@pytest.mark.parametrize(
    "options", [{}, wide({"pipeline_chunks": 2, "scan_layers": True})], ids=str
)
def test_1f1b_carries_state(options, monkeypatch):
    expected = loss_and_grads(drifting(), BATCH, microbatches=4)
    monkeypatch.delattr("jaxshard.stack.running.run_gpipe")
    model = drifting(PIPELINED, **options)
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


class Penalised(nnx.Module):
    """Wraps an MLP, and reports the rows that it saw and a loss of 1 for each."""

    def __init__(self, mlp):
        self.mlp = mlp

    def __call__(self, x):
        return js.layers.LayerOutput(self.mlp(x), sums=js.layers.Sums(loss=len(x), rows=len(x)))


def penalise(model):
    """Returns the number of layers."""
    stacks = [m for _, m in nnx.iter_modules(model) if isinstance(m, js.layers.LayerStack)]
    layers = [layer for stack in stacks for layer in stack]
    for layer in layers:
        layer.mlp = Penalised(layer.mlp)
    return len(layers)


@pytest.mark.parametrize("architecture", ["T5ForConditionalGeneration", wide("Blip2Model")])
def test_every_stack_s_sums_reach_the_loss(architecture):
    model = js.from_config(config_for(architecture), rngs=nnx.Rngs(0))
    batch = sample_batch(model, 2, 5)
    before, layers = model(**batch), penalise(model)
    after = model(**batch)
    assert after.sums["rows"] == 2 * layers
    assert_close(after.loss_sum, before.loss_sum + 2 * layers)


def test_a_vision_transformer_shows_its_sums():
    sizes = {"image_size": 8, "patch_size": 4, "hidden_size": 8, "num_layers": 2, "num_heads": 2}
    model = js.VisionTransformer(**sizes, rngs=nnx.Rngs(0))
    penalise(model)
    assert nnx.jit(lambda model: model(np.zeros((3, 8, 8, 3), "f")).sums)(model)["rows"] == 6


class Stateless(nnx.Module):
    def __init__(self, state):
        self.state = state

    def init_cache(self, batch_size, capacity):
        return self.state and jnp.zeros(self.state)

    def __call__(self, hidden, *args, **inputs):
        return hidden


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: Counting(None), "Give it a method init_cache"),
        (lambda: Stateless((3, 1)), r"shape \(3, 1\) for 1 rows"),
        (lambda: Stateless((1, 3)), "got a cache and did not return it"),
    ],
)
def test_a_cache_that_cannot_work_is_refused(layer, message):
    model = gated()
    model.get_stack()[1] = layer()
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda model: model([[1, 2]], cache=model.init_cache(1, 4)), model)
    model.get_stack()[1] = Stateless(None)
    jax.eval_shape(lambda model: model([[1, 2]], cache=model.init_cache(1, 4)), model)


def matrix_casts_in_loops(jaxpr, in_loop=False):
    """How many float32 matrices of the MLP's shape a step's loops narrow, and use."""
    count = 0
    for equation in jaxpr.eqns:
        if in_loop and equation.primitive.name == "convert_element_type":
            result = equation.outvars[0].aval
            count += result.shape == (16, 8) and result.dtype == jnp.bfloat16
        for inner in jaxprs_in_params(equation.params):
            count += matrix_casts_in_loops(inner, in_loop or equation.primitive.name == "scan")
    return count


class Doubling(GatedLayer):
    def __call__(self, *args, **inputs):
        self.mlp.up.kernel[...] *= 2
        return super().__call__(*args, **inputs)


def test_a_layer_from_outside_casts_once_a_step_unless_it_changes_a_kernel():
    def casts(model):
        step = functools.partial(js.value_and_grad, batch=BATCH, microbatches=2)
        jaxpr = jax.make_jaxpr(lambda model: step(nnx.clone(model))[0])(model).jaxpr
        return matrix_casts_in_loops(partial_eval.dce_jaxpr(jaxpr, [True])[0])

    model = gated(dtype="bfloat16", param_dtype="float32")
    assert casts(model) == 0
    model.get_stack()[1] = Doubling(model.config, **model.options(nnx.Rngs(0)))
    assert casts(model) == 1


class OnTheMesh(GatedLayer):
    def __call__(self, hidden, *args, **inputs):
        whole = jax.NamedSharding(self.layout.mesh, jax.P())
        return super().__call__(jax.lax.with_sharding_constraint(hidden, whole), *args, **inputs)


@pytest.mark.each_jax
@pytest.mark.wide
def test_stages_branch_to_a_chunk_of_any_layers_that_leave_the_mesh_alone():
    def branches(model):
        step = functools.partial(js.value_and_grad, batch=BATCH, microbatches=2)
        lowered = jax.jit(lambda model: step(nnx.clone(model))).lower(model)
        return "one_chunk" in lowered.as_text(debug_info=True)

    model = gated("pipeline=2", pipeline_chunks=2)
    assert branches(model) == (jax.__version_info__ >= OLDEST_JAX)
    model.get_stack()[1] = OnTheMesh(model.config, **model.options(nnx.Rngs(0)))
    assert not branches(model)


class Residue(js.layers.ColumnParallelLinear):
    """Its weights are what bfloat16 rounds away, so a cast before the call would leave zeros."""

    def __call__(self, x):
        layer = nnx.clone(self)
        layer.kernel[...] = 300 * (
            self.kernel[...] - jax.lax.reduce_precision(self.kernel[...], 8, 7)
        )
        return js.layers.Linear.__call__(layer, x)


class Negated(js.layers.ColumnParallelLinear):
    def read_kernel(self, x):
        x, kernel = super().read_kernel(x)
        return x, -kernel


@pytest.mark.parametrize("kind", [Residue, Negated])
def test_generate_casts_no_kernel_that_a_layer_reads_in_its_own_way(kind):
    model = gated(dtype="bfloat16", param_dtype="float32")
    for layer in model.get_stack():
        init = jax.nn.initializers.normal(30.0)
        layer.mlp.up = kind(16, 8, kernel_init=init, **model.options(nnx.Rngs(0)))
    found = js.generate(model, [[5, 9]], max_new_tokens=1, output_log_probs=True)
    expected = model(found.sequences, labels=found.sequences).token_log_probs[:, -1:]
    assert_close(found.log_probs, expected, 0.01)


def test_a_tuple_names_what_the_call_asked_for():
    class Unpacking(nnx.Module):
        def __init__(self, block):
            self.block = block

        def __call__(self, *args, **inputs):
            return tuple(self.block(*args, **inputs))

    def shapes(model):
        asked = {"output_attentions": True, "output_router_logits": True}
        return jax.eval_shape(lambda model: dict(model(**BATCH, **asked).items()), model)

    model = tiny("Qwen3MoeForCausalLM")
    expected, stack = shapes(model), model.get_stack()
    stack[0] = Unpacking(stack[0])
    assert shapes(model) == expected and len(expected["router_logits"]) == 2


@pytest.mark.parametrize(
    ("stored", "computed", "copies"), [("float32", "bfloat16", 22), ("bfloat16", "float32", 0)]
)
def test_generate_copies_only_matrices_that_get_narrower(stored, computed, copies):
    model = nnx.eval_shape(lambda: gated(dtype=computed, param_dtype=stored))
    cast = jax.eval_shape(lambda m: add_decoding_casts(m, m.get_output_embeddings()), model)
    assert len(jax.tree.leaves(cast)) - len(jax.tree.leaves(model)) == copies
