"""What a train step computes, recomputes and sends, read off its program."""

import collections

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval

import jaxshard as js
from jaxshard.training.one_f_one_b.branches import OLDEST_JAX
from tests.support import (
    PIPELINED,
    SHARDED,
    assert_close,
    config_for,
    h100,
    loss_and_grads,
    text_batch,
    tiny,
    wide,
)

BATCH = text_batch(4, 6)


def counted(model, **options):
    """Each product and kernel of a step that is not dead, by its name and its sizes."""

    def step(model):
        return js.value_and_grad(nnx.clone(model), BATCH, **options)

    def walk(jaxpr, times):
        for equation in jaxpr.eqns:
            sizes = {
                size for each in (*equation.invars, *equation.outvars) for size in each.aval.shape
            }
            found[equation.primitive.name, frozenset(sizes)] += times
            for inner in jaxprs_in_params(equation.params):
                walk(inner, times * equation.params.get("length", 1))

    found, jaxpr = collections.Counter(), jax.make_jaxpr(step)(model).jaxpr
    walk(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0], 1)
    return lambda name, size=None: sum(
        count for (own, sizes), count in found.items() if own == name and size in (None, *sizes)
    )


@pytest.mark.each_jax
@pytest.mark.parametrize(
    ("mesh", "remat", "passes", "products"),
    [
        (None, False, 2, 9),
        wide(None, "selective", 2, 9),
        (None, True, 2, 11),
        (PIPELINED, False, 3, 9),
        wide("pipeline=2", True, 3, 11),
    ],
)
def test_an_mlp_is_recomputed_only_if_that_is_asked_for(mesh, remat, passes, products):
    model = tiny("Qwen2ForCausalLM", mesh, remat=remat)
    assert counted(model, microbatches=2 if mesh else 1)("dot_general", 48) == passes * products


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "gather_once", "branches"),
    [
        ("fsdp=2,pipeline=2", True, True),
        wide("fsdp=2,pipeline=2", False, False),
        (PIPELINED, None, False),
    ],
)
def test_only_a_stage_with_no_collectives_branches_to_its_chunk(mesh, gather_once, branches):
    model = tiny("Qwen2ForCausalLM", mesh, {"num_hidden_layers": 4}, pipeline_chunks=2)
    count = counted(model, microbatches=2, gather_once=gather_once)
    assert bool(count("cond", 48)) == (branches and jax.__version_info__ >= OLDEST_JAX)


def test_a_large_activation_has_the_same_derivatives_in_both_modes():
    """From this size on, JAX 0.10's CPU recomputes it behind a branch."""
    x = jax.random.normal(jax.random.key(0), (1, 2048, 4))

    def mlp(slope):
        return js.layers.MLP(4, 256, activation=lambda x: jnp.tanh(slope * x), rngs=nnx.Rngs(0))

    def ours(x, slope):
        return mlp(slope)(x).var()

    def plain(x, slope):
        layer = mlp(slope)
        return layer.down(jnp.tanh(slope * layer.up(x))).var()

    def derivatives(loss):
        return jax.grad(loss, (0, 1))(x, 2.0), jax.jvp(loss, (x, 2.0), (x, 1.0))

    traced = jax.jit(lambda: derivatives(ours)).trace()
    assert ("cond[" in str(traced.jaxpr)) == (jax.__version_info__ < (0, 11, 2))
    assert_close(traced.lower().compile()(), jax.jit(lambda: derivatives(plain))())


def test_remat_keeps_attention_s_output_and_takes_a_policy():
    def exponentials(remat):
        return counted(tiny("Qwen2ForCausalLM", remat=remat))("exp")

    nothing = jax.checkpoint_policies.nothing_saveable
    assert exponentials(False) == exponentials(True) < exponentials(nothing)


def test_the_plain_loss_takes_three_products_and_agrees_with_the_weighted_one():
    model = tiny("Qwen2ForCausalLM", SHARDED, {"num_hidden_layers": 1}, vocab_multiple=7)
    assert counted(model)("dot_general", 56) == 3 * 4  # for each of four chunks

    def weighted(output, _):
        return -output.token_log_probs.sum(), output.loss_count

    assert_close(loss_and_grads(model, BATCH), loss_and_grads(model, BATCH, loss_fn=weighted))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("fsdp=2,pipeline=2", {}),
        ("pipeline=2", {"schedule": "gpipe"}),
        ("fsdp=2", {"gather_once": False}),
    ],
)
def test_weights_that_are_cast_once_get_float32_gradients(mesh, options):
    found = loss_and_grads(tiny(mesh=mesh, dtype="bfloat16"), BATCH, microbatches=2, **options)
    assert {grad.dtype for grad in found[1].values()} == {jnp.dtype("float32")}
    assert_close(found, loss_and_grads(tiny(), BATCH), 0.1)


@pytest.mark.h100
@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [{"fsdp": 2}, wide({"fsdp": 2, "pipeline": 2})],
    ids=str,
)
def test_weights_travel_once_a_step_in_16_bits(sizes):
    config = config_for("Qwen2ForCausalLM", hidden_size=256, intermediate_size=1536)
    model = h100.model(config, h100.mesh(**sizes))

    def of_the_mlp(**options):
        program = h100.gradient_step(model, 8, 16, microbatches=4, **options)
        return [c for c in h100.collectives(program) if c.size >= 256 * 1536 // 8]

    once = of_the_mlp()
    assert not any(c.in_loop for c in once)
    assert {c.dtype for c in once if c.kind == "all-gather"} == {"bf16"}
    assert any(c.in_loop for c in of_the_mlp(gather_once=False))
    assert js.compiler_options(model.mesh) and not js.compiler_options(js.make_mesh())


@pytest.mark.h100
@pytest.mark.wide
def test_gather_once_holds_for_one_microbatch_too():
    config = config_for("Qwen2ForCausalLM", intermediate_size=1536, num_hidden_layers=1)
    model = h100.model(config, h100.mesh(fsdp=2), attention="reference")
    program = h100.gradient_step(model, 2, 8, gather_once=True)
    large = [c for c in h100.collectives(program) if c.size >= 32 * 1536 // 2]
    assert {(c.kind == "all-gather", c.dtype) for c in large} == {(True, "bf16"), (False, "f32")}


@pytest.mark.each_jax
@pytest.mark.h100
@pytest.mark.slow
def test_a_look_up_on_fsdp_and_context_gathers_no_activations():
    mesh = h100.mesh(fsdp=2, context=4)
    table = h100.model(config_for("Qwen2ForCausalLM"), mesh).get_input_embeddings()
    ids = h100.array(mesh, (2, 64), "int32", "fsdp")
    program = h100.compiled(jax.grad(lambda t, ids: (t(ids) ** 2).sum()), table, ids)
    assert max(c.size for c in h100.collectives(program)) <= 2 * 64 * table.features // 8


@pytest.mark.h100
def test_remat_keeps_cudnn_s_output_too():
    config = config_for("Qwen2ForCausalLM", hidden_size=256)
    model = h100.model(config, h100.mesh(), attention="cudnn", remat=True)
    assert (
        counted(model)("dot_product_attention_fwd_wrapper")
        == counted(model)("dot_product_attention_bwd_wrapper")
        > 0
    )
