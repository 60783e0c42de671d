import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.io.load import abstract_model
from tests.support import (
    CONTEXT,
    DROPOUT,
    PIPELINED,
    SHARDED,
    assert_close,
    config_for,
    loss_and_grads,
    on_one_device,
    relative_error,
    text_batch,
    tiny,
    wide,
)


def pair_loss(output, part):
    """Rows 2i and 2i + 1 belong together."""
    first, second = output.token_log_probs.sum(1).reshape(-1, 2).T
    weights = part["extra"]["weight"][::2] * part["extra"]["gain"]
    return (
        (weights * jnp.tanh((first - second) / 20)).sum(),
        len(first),
        {
            "won": (first > second).sum(),
            "sides": jnp.stack([first.sum(), second.sum()]),  # as long as a microbatch, yet summed
            "by_row": output.token_log_probs.sum(1),
            "by_pair": jnp.stack([first, second]),
        },
    )


@pytest.mark.parametrize(
    "mesh",
    [
        CONTEXT,
        wide("data=2"),
        wide("data=2,pipeline=2"),
    ],
)
def test_a_loss_over_pairs_with_extras_and_metrics(mesh):
    batch = text_batch() | {"extra": {"weight": np.arange(8.0), "gain": 0.5}}

    def plain(model):
        total, count, metrics = pair_loss(model(**text_batch()), batch)
        return total / count, metrics

    expected, expected_grads = nnx.jit(nnx.value_and_grad(plain, has_aux=True))(tiny())
    # Each replica holds one row of a pair, and loss_fn must still see both.
    found, grads = js.value_and_grad(
        tiny(mesh=mesh), batch, microbatches=4, loss_fn=pair_loss, has_aux=True
    )
    assert_close((found, js.state_dict(grads)), (expected, js.state_dict(expected_grads)))


class Rows(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(jnp.ones(()))

    def __call__(self, x):
        return x * self.gain[...]


def metric_of_eight_rows(metric, microbatches):
    options = {"loss_fn": lambda by_row, _: (by_row.sum(), 1, metric(by_row)), "has_aux": True}
    batch = {"x": np.arange(8)}
    return js.value_and_grad(Rows(), batch, microbatches=microbatches, **options)[0][1]


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda by_row: by_row.reshape(2, 2).sum(1), "takes only 4 rows"),
        (lambda by_row: {"all": jnp.outer(by_row, by_row)}, r"\['all'\] has shape \(4, 4\)"),
    ],
)
def test_metrics_that_may_go_by_row_are_never_summed(metric, message):
    with pytest.raises(ValueError, match=message):
        metric_of_eight_rows(metric, microbatches=2)


def test_a_pair_s_metric_that_is_squeezed_to_a_scalar_is_joined():
    found = metric_of_eight_rows(lambda by_row: by_row.reshape(-1, 2).sum(1).squeeze(), 4)
    assert found.tolist() == [1, 5, 9, 13]


@pytest.mark.each_jax
def test_a_loss_fn_sees_the_present_value_of_what_it_closes_over():
    model, batch, gain = Rows(), {"x": np.arange(8)}, [1.0]

    def loss_fn(by_row, _):
        return gain[0] * by_row.sum(), len(by_row)

    assert js.value_and_grad(model, batch, loss_fn=loss_fn)[0] == 3.5
    gain[0] = 2.0
    assert js.value_and_grad(model, batch, loss_fn=loss_fn)[0] == 7


@pytest.mark.each_jax
@pytest.mark.parametrize(
    ("dtype", "mesh", "tolerance"),
    [
        ("bfloat16", SHARDED, 0.1),
        wide("bfloat16", "pipeline=2,tensor=2", 0.1),
        wide("float16", "fsdp=2", 0.02),
    ],
)
def test_sixteen_bit_compute_over_float32_parameters(dtype, mesh, tolerance):
    model = tiny(mesh=mesh, dtype=dtype)
    output = nnx.eval_shape(lambda model: model(**text_batch()), model)
    assert (output.logits.dtype, output.loss.dtype) == (dtype, "float32")
    loss, grads = loss_and_grads(model, text_batch(), microbatches=2)
    assert {grad.dtype.name for grad in grads.values()} == {"float32"}
    assert_close((loss, grads), on_one_device(), tolerance)
    assert relative_error(loss, on_one_device()[0]) > 0


def test_with_adapters_only_they_train_by_default():
    model, batch = tiny(config={"n_layer": 1}), text_batch(2, 4)
    js.add_lora(model, rank=2, alpha=4, targets=["c_attn"], rngs=nnx.Rngs(0))

    def step(model, optimizer, **options):
        _, grads = js.value_and_grad(model, batch, **options)
        optimizer.update(model, grads)
        return grads

    def trained(wrt, /, **options):
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=wrt)
        return nnx.eval_shape(functools.partial(step, **options), model, optimizer)

    assert len(jax.tree.leaves(trained(nnx.LoRAParam))) == 2
    with pytest.raises(ValueError, match="pytree structure error"):  # as the manual quotes it
        trained(nnx.Param)
    assert len(jax.tree.leaves(trained(nnx.Param, wrt=nnx.Param))) == len(jax.tree.leaves(model))
    assert js.flops_per_step(model, batch) == js.flops_per_step(model, batch, wrt=nnx.LoRAParam)


@pytest.mark.each_jax
def test_dropout_moves_on_each_step_unless_given_a_key():
    model, batch = tiny(config=DROPOUT | {"n_layer": 1}), text_batch()

    def loss(**options):
        return float(js.value_and_grad(model, batch, **options)[0])

    model.train()
    keyed = loss(rngs=jax.random.key(1))
    assert len({loss(), loss(), keyed, loss(rngs=nnx.Rngs(dropout=2))}) == 4
    assert loss(rngs=jax.random.key(1)) == keyed
    closed_over = jax.jit(lambda key: model(**batch, rngs=key).loss)
    assert closed_over(jax.random.key(1)) == pytest.approx(keyed, rel=1e-6)
    model.eval()
    assert model(**batch).loss == model(**batch).loss


class Doubled(js.GPT2LMHeadModel):
    def __call__(self, **batch):
        output = super().__call__(**batch)
        output.loss_sum *= 2
        return output


@pytest.mark.parametrize(
    ("cls", "more", "options", "message"),
    [
        (Doubled, {}, {"schedule": "1f1b"}, "__call__ of its own. Pass schedule='gpipe'"),
        (None, {"output_hidden_states": True}, {"schedule": "interleaved"}, "outputs by layer"),
        (Doubled, {}, {"gather_once": True}, "__call__ of its own. Leave gather_once out"),
    ],
)
def test_a_way_to_run_that_is_named_is_never_replaced(cls, more, options, message):
    mesh = js.parse_mesh(SHARDED if "gather_once" in options else PIPELINED)
    loading = {"mesh": mesh, "cls": cls, "pipeline_chunks": 2}
    model = abstract_model(config_for("GPT2LMHeadModel", n_layer=4), **loading)
    with pytest.raises(ValueError, match=message):
        js.value_and_grad(model, text_batch() | more, microbatches=2, **options)


def test_gathering_once_for_one_microbatch_gives_the_same_gradients():
    found = loss_and_grads(tiny(mesh=SHARDED), text_batch(), gather_once=True)
    assert_close(found, on_one_device())


def test_a_subclass_keeps_its_own_call():
    loss, grads = loss_and_grads(tiny(mesh=PIPELINED, cls=Doubled), text_batch(), microbatches=2)
    assert_close((loss, grads), jax.tree.map(lambda value: 2 * value, on_one_device()))


@pytest.mark.each_jax
@pytest.mark.parametrize("mesh", [None, wide("data=2,pipeline=2")])
def test_select_trains_only_what_it_names(mesh):
    model, wrt = tiny(mesh=mesh), js.select("*.mlp.c_fc.*", "transformer.ln_f.weight")
    adamw = optax.adamw(0.1, mask=js.decay_mask(model))
    optimizer = nnx.Optimizer(model, adamw, wrt=wrt)
    before = js.state_dict(model)
    _, grads = js.value_and_grad(model, text_batch(), wrt=wrt, microbatches=2)
    nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))(model, optimizer, grads)
    grads, after = js.state_dict(grads), js.state_dict(model)
    assert len(grads) == 5
    assert_close(grads, {name: on_one_device()[1][name] for name in grads})
    assert {name for name in before if (before[name] != after[name]).any()} == set(grads)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["*.mlp.*", "lm_haed.*"], "'lm_haed.*' matches no tensor"),
        (["transformer.h.2.*"], "matches no tensor"),
    ],
)
def test_select_is_never_widened_or_empty(patterns, message):
    with pytest.raises(ValueError, match=message):
        nnx.Optimizer(tiny(), optax.sgd(0.1), wrt=js.select(*patterns))


def test_decay_mask_spares_norms_and_biases():
    model = tiny()
    params = jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param))
    decay = optax.add_decayed_weights(1.0, js.decay_mask(model))
    updates, _ = decay.update(jax.tree.map(jnp.zeros_like, params), decay.init(params), params)
    for name, update in js.state_dict(updates).items():
        assert update.any() == (name.endswith("weight") and ".ln_" not in name), name


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        (text_batch(6), {"microbatches": 2}, "6 rows.*2 microbatches on 2 data shards.*such as 8"),
        (text_batch(), {"microbatches": 0}, "microbatches=0"),
        (
            text_batch(),
            {"microbatches": 4, "rows_together": 4},
            "2 rows would cut through groups of 4",
        ),
        (text_batch(), {"schedule": "fast"}, "Unknown schedule"),
        (text_batch() | {"labels": None}, {}, "Add labels"),
        (text_batch() | {"extra": np.ones(4)}, {"microbatches": 2}, "extra has 4 rows"),
        (text_batch(), {"loss_fn": lambda output, _: output.loss}, r"must return \(sum, count\)"),
        (text_batch(), {"wrt": nnx.BatchStat}, "matches no variable"),
        (text_batch() | {"input_ids": np.full((8, 11), 500)}, {}, "holds 500"),
    ],
)
def test_bad_arguments(batch, options, message):
    with pytest.raises(ValueError, match=message):
        js.value_and_grad(tiny(mesh=CONTEXT), batch, **options)


def test_a_head_of_the_users_beside_adapters_is_not_frozen_in_silence():
    class Wrapper(nnx.Module):
        def __init__(self):
            self.inner = tiny(config={"n_layer": 1})
            js.add_lora(self.inner, rank=2, alpha=2, rngs=nnx.Rngs(0))

        def __call__(self, **batch):
            return self.inner(**batch)

    wrapper = Wrapper()
    _, grads = nnx.eval_shape(lambda model: js.value_and_grad(model, text_batch()), wrapper)
    assert jax.tree.structure(grads) == jax.tree.structure(nnx.state(wrapper, nnx.LoRAParam))
    wrapper.head = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="weights of its own, 'head.bias'"):
        js.value_and_grad(wrapper, text_batch())
