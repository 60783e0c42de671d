"""Only the mesh changes: the loss, the gradients and three optimizer steps stay the same."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxshard as js
from tests.support import (
    CONTEXT,
    DROPOUT,
    PIPELINED,
    SHARDED,
    assert_close,
    loss_and_grads,
    mesh_of,
    oracle,
    text_batch,
    tiny,
    wide,
)

# Heads, widths, layers and lengths that divide by nothing useful.
AWKWARD = {
    "GPT2LMHeadModel": {
        "n_embd": 24,
        "n_head": 3,
        "n_layer": 5,
        "n_inner": 37,
        "scale_attn_by_inverse_layer_idx": True,
    },
    "Qwen2ForCausalLM": {
        "hidden_size": 56,
        "num_attention_heads": 14,
        "num_hidden_layers": 5,
        "intermediate_size": 37,
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 2,
    },
}
LAYOUTS = {
    "1f1b": ("pipeline=4", {}, {"microbatches": 8}),
    "gpipe": ("pipeline=2", {}, {"microbatches": 4, "schedule": "gpipe"}),
    "interleaved": (
        "pipeline=2",
        {"pipeline_chunks": 2},
        {"microbatches": 4, "schedule": "interleaved"},
    ),
    "context": ("context=4", {}, {}),
    "sequence": ("tensor=4", {"sequence_parallel": True}, {}),
    "three axes": (PIPELINED, {}, {"microbatches": 2}),
    "interleaved and sequence": (
        PIPELINED,
        {"pipeline_chunks": 2, "sequence_parallel": True},
        {"microbatches": 2},
    ),
    "fsdp and context": (CONTEXT, {}, {}),
}
USUAL = ("interleaved and sequence", "fsdp and context")


def train(model, **options):
    """The first step's loss and gradients, then the losses and weights of three steps."""
    # Adam's usual epsilon would blow the rounding of a gradient that is truly zero up to a step.
    adamw = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(1e-2, eps=1e-4))
    optimizer = js.place(nnx.Optimizer(model, adamw, wrt=nnx.Param), model.mesh)
    traces, before = [], jax.tree.leaves(js.shardings((model, optimizer)))

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, batch):
        traces.append(1)
        loss, grads = js.value_and_grad(model, batch, **options)
        optimizer.update(model, grads)
        return loss, grads, optax.tree.norm(grads)

    batches = (js.shard_batch(text_batch(seed=seed), model.mesh) for seed in range(3))
    losses, grads, norms = zip(*(step(model, optimizer, batch) for batch in batches), strict=True)
    assert len(traces) == 1
    assert jax.tree.leaves(js.shardings((model, optimizer))) == before
    first = (float(losses[0]), js.state_dict(grads[0]))
    return first, (np.array(losses), np.array(norms), js.state_dict(model))


@functools.cache
def expected(architecture):
    theirs, folder = oracle.checkpoint(architecture, **AWKWARD[architecture])
    return folder, oracle.loss_and_grads(theirs, text_batch()), train(js.from_pretrained(folder))[1]


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("architecture", "layout"),
    [
        pytest.param("Qwen2ForCausalLM", layout, marks=() if layout in USUAL else pytest.mark.wide)
        for layout in LAYOUTS
    ]
    + [wide("GPT2LMHeadModel", layout) for layout in ("1f1b", "sequence", "three axes")],
)
def test_gradients_match_pytorch_and_steps_match_one_device(architecture, layout):
    (mesh, loading, options), (folder, pytorch, one_device) = (
        LAYOUTS[layout],
        expected(architecture),
    )
    first, steps = train(js.from_pretrained(folder, mesh=mesh_of(mesh), **loading), **options)
    assert_close(first, pytorch)
    assert_close(steps, one_device)


def with_dropout(mesh=None, **options):
    model = tiny(mesh=mesh, config=DROPOUT | {"n_layer": 3, "n_embd": 24, "n_head": 3}, **options)
    model.train()
    return model


@functools.cache
def steps_with_dropout():
    return train(with_dropout())


@pytest.mark.parametrize(
    ("mesh", "loading", "options"),
    [
        (SHARDED, {"remat": "mlp"}, {"microbatches": 2}),
        *(
            wide(*case)
            for case in [
                ("context=2,tensor=2", {"sequence_parallel": True, "remat": "attention"}, {}),
                (
                    "fsdp=2,tensor=2",
                    {"sequence_parallel": True, "remat": "selective"},
                    {"microbatches": 2, "gather_once": False},
                ),
                ("data=2,pipeline=2", {"remat": True}, {"microbatches": 2, "schedule": "gpipe"}),
                ("data=2,pipeline=2,context=2", {"pipeline_chunks": 2}, {"microbatches": 4}),
                ("fsdp=2,pipeline=2", {"pipeline_chunks": 2}, {"microbatches": 4}),
            ]
        ),
    ],
)
@pytest.mark.slow
def test_dropout_masks_do_not_depend_on_the_mesh(mesh, loading, options):
    assert_close(train(with_dropout(mesh, **loading), **options), steps_with_dropout())


@pytest.mark.slow
def test_plain_calls_and_plain_autodiff_on_a_pipeline():
    model, batch = with_dropout(PIPELINED), text_batch()
    gradient = nnx.jit(nnx.value_and_grad(lambda model: model(**batch).loss))
    loss, grads = gradient(model)
    assert_close((float(loss), js.state_dict(grads)), steps_with_dropout()[0])


@pytest.mark.wide
def test_outputs_by_layer_on_a_pipeline_with_a_short_batch():
    wanted = {"output_hidden_states": True, "output_attentions": True}
    run = nnx.jit(lambda model: model(**text_batch(rows=3), **wanted))
    assert_close(run(with_dropout(PIPELINED, pipeline_chunks=2)), run(with_dropout()))


@pytest.mark.parametrize(
    "architecture",
    [
        wide("Qwen2Model"),
        "GPT2ForSequenceClassification",
        wide("Qwen2ForTokenClassification"),
    ],
)
@pytest.mark.slow
def test_other_heads_on_a_pipeline(architecture):
    batch, options = text_batch(), {}
    labels = batch.pop("labels")
    if "For" in architecture:
        batch["labels"] = (
            labels[:, 0] % 2 if "Sequence" in architecture else np.minimum(labels, labels % 2)
        )
    else:
        options["loss_fn"] = lambda out, part: (jnp.sin(out[0]).sum(), part["attention_mask"].sum())
    found = loss_and_grads(tiny(architecture, PIPELINED), batch, microbatches=2, **options)
    assert_close(found, loss_and_grads(tiny(architecture), batch, **options))


@settings(max_examples=3)
@given(
    axes=st.lists(
        st.sampled_from(["data", "fsdp", "pipeline", "context", "tensor"]), min_size=3, max_size=3
    ),
    heads=st.sampled_from([(9, 3), (7, 1), (6, 2), (5, 5)]),
    layers=st.integers(1, 5),
    width=st.integers(9, 30),
    length=st.integers(3, 17),
    microbatches=st.integers(1, 3),
    chunks=st.integers(1, 2),
    sequence_parallel=st.booleans(),
)
@example(["tensor"] * 3, (28, 4), 1, 21, 5, 1, 1, False)
@pytest.mark.slow
@pytest.mark.wide
def test_random_shapes_on_random_meshes(
    axes, heads, layers, width, length, microbatches, chunks, sequence_parallel
):
    config = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "head_dim": 4}
    config |= {"num_hidden_layers": layers, "intermediate_size": width, "tie_word_embeddings": True}
    mesh = ",".join(f"{axis}={2 ** axes.count(axis)}" for axis in sorted(set(axes)))
    options = {"pipeline_chunks": chunks, "sequence_parallel": sequence_parallel}
    model = tiny("Qwen2ForCausalLM", mesh, config, **options)
    batch = text_batch(microbatches * model.layout.size("batch"), length)
    found = loss_and_grads(model, batch, microbatches=microbatches)
    assert_close(found, loss_and_grads(tiny("Qwen2ForCausalLM", None, config), batch))
