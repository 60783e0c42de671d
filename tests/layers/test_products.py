"""The forms that products take on a CPU, against the plain ones that other devices get."""

import contextlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxshard as js
from jaxshard.kernels.ragged_dot import backends, reference
from jaxshard.layers import products
from jaxshard.layers.products import against_table, project
from jaxshard.stack import running
from tests.support import (
    CONTEXT,
    SHARDED,
    UNEVEN,
    assert_close,
    h100,
    loss_and_grads,
    mesh_of,
    on_one_device,
    shard_shapes,
    text_batch,
    tiny,
    wide,
)
from tests.support.adapters import with_lora

WHOLE = js.Layout.of(None)
SHAPES = st.lists(st.integers(1, 5), max_size=3).map(tuple)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f")


def scratch(function, *arguments):
    return h100.temporary_bytes(jax.jit(function).lower(*arguments).compile())


@pytest.mark.parametrize(
    ("leading", "outputs"),
    [
        ((2, 3), (3, 4)),
        ((5,), (2,)),
        *(
            pytest.param(leading, outputs, marks=pytest.mark.wide)
            for leading in [(), (1, 4, 2)]
            for outputs in [(2,), (9,), (3, 4)]
        ),
    ],
)
def test_a_projection_and_its_derivatives(leading, outputs):
    x, kernel = normal(*leading, 4), normal(4, *outputs)

    def results(product):
        out, pull_back = jax.vjp(product, x, kernel)
        along_one = jax.jvp(lambda kernel: product(x, kernel), (kernel,), (kernel**2,))[1]
        mapped = jax.vmap(product, (None, 0))(x, jnp.stack([kernel, -kernel]))
        return out, pull_back(jnp.sin(out)), along_one, mapped

    found = jax.jit(lambda: results(lambda x, kernel: project(x, kernel, WHOLE)))()
    plain = jax.jit(lambda: results(lambda x, kernel: jnp.tensordot(x, kernel, 1)))()
    assert_close(found, plain, 1e-5)


@pytest.mark.each_jax
def test_a_projection_of_an_explicitly_split_length():
    mesh = jax.make_mesh((2,), ("length",), axis_types=(jax.sharding.AxisType.Explicit,))
    x, kernel = normal(2, 6, 4), normal(4, 5)
    with jax.set_mesh(mesh):
        found = project(jax.device_put(x, jax.P(None, "length")), jnp.asarray(kernel), WHOLE)
    assert shard_shapes(found) == {(2, 3, 5)}
    assert_close(found, x @ kernel, 1e-5)


@settings(max_examples=5)
@given(leading=SHAPES)
@example(leading=(3, 6))
def test_rows_against_a_table(leading):
    x, table = normal(*leading, 4), normal(7, 4)
    assert_close(against_table(x, table, jnp.float32, WHOLE), x @ table.T, 1e-5)


@pytest.mark.each_jax
@pytest.mark.parametrize("mesh", [None, pytest.param("fsdp=2", marks=pytest.mark.wide)])
def test_many_tokens_logits_and_their_derivatives_need_no_copy_of_the_table(mesh):
    size = 8 * 2048 + 5  # so that the table is padded, and the last strip overlaps
    head = js.layers.VocabParallelEmbedding(size, 16, mesh=mesh_of(mesh), rngs=nnx.Rngs(0))
    x = normal(2, 9, 16)

    def results(logits):
        out, pull_back = jax.vjp(logits, head, x)
        return out, pull_back(jnp.sin(out)), jax.jvp(logits, (head, x), (head, x))[1]

    found = jax.jit(lambda: results(type(head).attend))()
    plain = jax.jit(lambda: results(lambda head, x: x @ head.embedding[:size].T))()
    assert_close(found, plain, 1e-5)
    if mesh is None:
        assert scratch(type(head).attend, head, x) < head.embedding[...].nbytes / 2


@pytest.mark.each_jax
@pytest.mark.wide
def test_layers_share_their_loops_scratch_memory():
    """Attention and the experts, where a CPU would make every layer's zeros at the start."""
    x = normal(1, 1024, 256)
    experts = js.layers.MixtureOfExperts(256, 4, num_experts=4, top_k=2, rngs=nnx.Rngs(0))

    def needs(layer, depth):
        def deep(x):
            for _ in range(depth):
                x = layer(x)
            return x

        def backward(pull_back, x):
            return pull_back(x)

        return np.array([scratch(deep, x), scratch(backward, jax.vjp(deep, x)[1], x)])

    def attention(x):
        heads = x.reshape(1, 1024, 4, 64)
        return js.flash_attention(heads, heads, heads).reshape(x.shape)

    # Each attention's backward pass holds its transposed input.
    for layer, held in ((attention, [0, 1]), (lambda x: experts(x)[0], [0, 0])):
        for_each = (needs(layer, 4) - needs(layer, 2)) / 2 / x.nbytes
        assert list(for_each.round()) == held


@pytest.mark.each_jax
def test_an_mlp_keeps_one_wide_array_for_the_backward_pass():
    mlp, x = js.layers.MLP(4, 13, rngs=nnx.Rngs(0)), normal(2, 3, 4)
    _, pull_back = jax.vjp(lambda mlp, x: mlp(x), mlp, x)
    assert [array.shape for array in jax.tree.leaves(pull_back)].count((2, 3, 13)) == 1


@contextlib.contextmanager
def as_on_a_gpu(monkeypatch, memory=0):
    """With no `memory`, FSDP saves all it can."""
    gpu, asked = types.SimpleNamespace(platform="gpu"), []
    monkeypatch.setattr(products, "target_device", lambda _: asked.append(1) or gpu)
    monkeypatch.setattr(running, "memory_of", lambda _: memory)
    with jax.default_matmul_precision("F32_F32_F32"):  # which no cached trace has
        yield
    assert asked


@pytest.mark.each_jax
@pytest.mark.parametrize(
    ("mesh", "options", "microbatches"),
    [(SHARDED, {}, 1), wide(CONTEXT, {"remat": True}, 2), wide("fsdp=2,pipeline=2", {}, 2)],
)
def test_fsdp_gives_the_same_in_a_gpus_order(mesh, options, microbatches, monkeypatch):
    expected, model = on_one_device("Qwen2ForCausalLM"), tiny("Qwen2ForCausalLM", mesh, **options)
    with as_on_a_gpu(monkeypatch):
        found = loss_and_grads(model, text_batch(), microbatches=microbatches, gather_once=False)
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("architecture", "mesh"),
    [("Qwen3MoeForCausalLM", "fsdp=2,expert=2"), wide("GPT2LMHeadModel", SHARDED)],
)
def test_so_does_a_step_with_memory_to_spare(architecture, mesh, monkeypatch):
    def step(mesh):
        model = tiny(architecture, mesh, {"num_hidden_layers": 1}, dtype="float16")
        return loss_and_grads(model, text_batch())

    expected, casts, add_casts = step(None), [], running.add_casts
    monkeypatch.setattr(running, "add_casts", lambda tree: casts.append(1) or add_casts(tree))
    monkeypatch.setattr(backends, "choose", lambda *_: (reference, 4))
    with as_on_a_gpu(monkeypatch, memory=1e9):
        assert_close(step(mesh), expected, 0.01)
    assert casts


@pytest.mark.wide
def test_so_do_adapters_with_dropout_on_quantized_weights(monkeypatch):
    def step(mesh):
        model = tiny("Qwen2ForCausalLM", mesh, {"num_hidden_layers": 1}, quantize="nf4")
        with_lora(model, dropout=0.2, use_dora=True).train()
        return loss_and_grads(model, text_batch())

    expected = step(None)
    with as_on_a_gpu(monkeypatch):
        assert_close(step(CONTEXT), expected)


@pytest.mark.each_jax
@pytest.mark.parametrize(
    ("kind", "mesh"), [(js.layers.RMSNorm, CONTEXT), wide(js.layers.LayerNorm, None)]
)
def test_a_norm_of_long_rows_has_the_same_derivatives(kind, mesh, monkeypatch):
    norm, x = kind(6, mesh=mesh_of(mesh), rngs=nnx.Rngs(0)), normal(2, 512, 6)

    def results():
        def loss(norm, x):
            return jnp.sin(norm(x) + 1).sum()

        both = jax.jit(lambda *at: (jax.grad(loss, (0, 1))(*at), jax.jvp(loss, at, at)))
        return jax.tree.leaves(both(norm, x)), "[2,4,6]" in str(both.trace(norm, x).jaxpr)

    expected, _ = results()
    with as_on_a_gpu(monkeypatch):
        found, in_runs = results()
    assert_close(found, expected)
    assert in_runs


@pytest.mark.parametrize(("on_gpu", "mesh"), [(True, UNEVEN), wide(False, None)])
def test_log_probs_are_exact_in_16_bits_and_take_any_weights(on_gpu, mesh, monkeypatch):
    table, x = (jnp.asarray(normal(*s), "bfloat16").astype("f") for s in ((50, 16), (4, 6, 16)))
    labels, weights = np.arange(-1, 47, 2).reshape(4, 6), normal(4, 6)
    labels[0, 0] = -100
    options = {"vocab_multiple": 1, "dtype": "bfloat16", "mesh": mesh_of(mesh), "rngs": nnx.Rngs(0)}
    head = js.layers.VocabParallelEmbedding(50, 16, embedding_init=lambda *_: table, **options)

    def ours(head, x):
        return js.layers.cross_entropy(x, head, labels).token_log_probs

    def plain(head, x):
        return (jax.nn.log_softmax(x @ head.embedding[:50].T) * jax.nn.one_hot(labels, 50)).sum(2)

    def results(log_probs):
        differentiated, pull_back = jax.vjp(log_probs, head, x)
        return (log_probs(head, x), differentiated), pull_back(weights)

    expected = jax.jit(lambda: results(plain))()
    device = as_on_a_gpu(monkeypatch) if on_gpu else contextlib.nullcontext()
    with device, jax.default_matmul_precision("default"):
        found = jax.jit(lambda: results(ours))()
    assert_close(found[0], expected[0], 1e-6)
    assert_close(found[1], expected[1], 1e-2)


def test_float16_holds_the_odds_of_a_large_flat_vocabulary():
    head = js.layers.VocabParallelEmbedding(70_000, 8, dtype="float16", rngs=nnx.Rngs(0))
    x = np.full((1, 1, 8), 0.01, "f")
    loss = jax.jit(jax.grad(lambda head: js.layers.cross_entropy(x, head, [[3]]).loss))
    assert_close(loss(head).embedding[3], -x[0, 0], 0.1)


@pytest.mark.parametrize(
    "architecture", ["Qwen2ForCausalLM", pytest.param("SamVisionModel", marks=pytest.mark.wide)]
)
def test_a_model_gives_the_same_with_other_devices_products(architecture, monkeypatch):
    model = tiny(architecture)
    random = np.random.default_rng(0)
    model = jax.tree.map(lambda a: a + 0.1 * random.normal(size=a.shape).astype("f"), model)
    if architecture == "SamVisionModel":
        inputs = normal(2, 3, model.config.image_size, model.config.image_size)
    else:
        inputs = text_batch(rows=2, length=5)["input_ids"]

    def results():
        return jax.jit(jax.value_and_grad(lambda model: (model(inputs)[0] ** 3).sum()))(model)

    found = results()
    with as_on_a_gpu(monkeypatch):
        assert_close(found, results())


@pytest.mark.each_jax
def test_keeping_an_order_in_memory_gathers_nothing():
    layout = js.Layout.of(mesh_of(SHARDED))

    def run(rows):
        return layout.constrain(
            products.in_axis_order(layout.constrain(rows, "batch"), layout) + 1, "batch"
        )

    rows = jax.device_put(np.ones((8, 8), "f"), layout.sharding(layout.axes("batch")))
    assert "all-gather" not in jax.jit(run).lower(rows).compile().as_text()
