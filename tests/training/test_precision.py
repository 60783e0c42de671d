"""Training in 16 bits: weights that would not move, and gradients that would overflow or vanish."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.io.load import abstract_model
from jaxshard.layers.products import as_cast_of
from tests.support import assert_close, config_for, loss_and_grads, text_batch, tiny

BATCH = text_batch(2, 4)
CURE = 'are bfloat16, as their checkpoint stores them.*dtype="mixed"'


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bfloat16")
    js.save_pretrained(tiny(param_dtype="bfloat16", config={"n_layer": 1}), folder)
    return folder


class Wrapper(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, **batch):
        return self.inner(**batch)


def loss_of(model):
    return model(**BATCH).loss


def ours(model):
    return js.value_and_grad(model, BATCH)


@pytest.mark.each_jax
@pytest.mark.parametrize(
    "gradient",
    [
        ours,
        lambda model: ours(Wrapper(model)),
        nnx.grad(loss_of),
        jax.grad(jax.jit(loss_of)),
        jax.grad(lambda model: model.model(BATCH["input_ids"]).last_hidden_state.sum()),
    ],
)
def test_weights_that_are_16_bits_by_accident_do_not_train(stored, gradient):
    with pytest.raises(ValueError, match=CURE):
        gradient(js.from_pretrained(stored))


def test_nor_do_those_of_a_part():
    model = abstract_model(config_for("SiglipModel"), param_dtype="bfloat16")
    model.origin.dtype_from_checkpoint = True
    ids = np.ones((1, model.config.text_config.max_position_embeddings), "i")
    gradient = jax.grad(lambda model: model.get_text_features(ids).pooler_output.sum())
    with pytest.raises(ValueError, match=CURE):
        jax.eval_shape(gradient, model)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("options", "dtype"), [({"dtype": "mixed"}, "float32"), ({"param_dtype": "bf16"}, "bfloat16")]
)
def test_a_type_that_is_named_trains(stored, options, dtype):
    grads = nnx.eval_shape(ours, js.from_pretrained(stored, **options))[1]
    assert {grad.dtype.name for grad in jax.tree.leaves(grads)} == {dtype}


@pytest.mark.each_jax
def test_frozen_16_bit_weights_pass_gradients_on(stored):
    model = js.from_pretrained(stored)
    assert js.flops_per_step(model, BATCH) > 0
    of_inputs = jax.grad(jax.jit(lambda x, model: model(inputs_embeds=x).logits.sum()))
    jax.eval_shape(of_inputs, np.ones((1, 4, 32), "f"), model)
    js.add_lora(model, rank=2, alpha=4, targets=["c_attn"], rngs=nnx.Rngs(0))
    for gradient in (ours, nnx.grad(nnx.jit(loss_of), argnums=nnx.DiffState(0, nnx.LoRAParam))):
        found = jax.tree.leaves(nnx.eval_shape(gradient, model))
        assert {each.dtype.name for each in found} == {"float32"}
    assert model.get_input_embeddings().embedding.dtype == jnp.bfloat16


class Bigrams(nnx.Module):
    def __init__(self, dtype):
        options = {"dtype": dtype, "rngs": nnx.Rngs(0)}
        self.table = js.layers.VocabParallelEmbedding(8, 8, vocab_multiple=8, **options)
        self.linear = js.layers.Linear(8, 8, **options)

    def __call__(self, input_ids):
        hidden = self.linear(self.table(input_ids))
        return js.layers.cross_entropy(hidden, self.table, input_ids, shift=True)


@pytest.mark.each_jax
def test_float16_gradients_of_many_tokens_neither_overflow_nor_vanish():
    batch = {"input_ids": np.random.default_rng(0).integers(0, 2, (128, 256))}
    # Small hidden states have small gradients. Large ones overflow at the first scale, and at 1.
    for bias in (0.0, 400.0):
        models = Bigrams("float16"), Bigrams("float32")
        for model in models:
            model.table.embedding[...] = model.table.embedding[...].at[:, 0].set(0)
            model.linear.bias[...] = np.eye(8, dtype="f")[0] * bias
        found, expected = (jax.tree.leaves(js.value_and_grad(model, batch)) for model in models)
        assert_close(found, expected, 0.02)


def test_float16_gradients_that_no_scale_makes_finite_are_reported():
    class Root(nnx.Module):
        dtype = jnp.float16

        def __init__(self):
            self.weight = nnx.Param(jnp.zeros(()))

        def __call__(self, x):
            return jnp.sqrt(self.weight[...] * x.sum())

    loss, grads = js.value_and_grad(Root(), {"x": np.ones(2)})
    assert np.isnan(loss) and grads["weight"][...] == 0


@pytest.mark.wide
def test_replicas_of_a_mixture_share_one_cast():
    def gradients(mesh):
        model = tiny("Qwen3MoeForCausalLM", mesh, {"num_hidden_layers": 1}, dtype="bfloat16")
        return loss_and_grads(model, text_batch(), microbatches=2)

    assert_close(gradients("data=2"), gradients(None), 0.02)


def test_a_copy_that_replicas_share_gives_each_its_own_gradient():
    product = jax.checkpoint(lambda weight, x: as_cast_of(weight, jnp.ones((3, 3))) @ x)
    x = np.arange(6, dtype="f").reshape(2, 3)
    grads = jax.grad(lambda weights: jax.vmap(product)(weights, x).sum())(np.zeros((2, 3, 3), "f"))
    np.testing.assert_array_equal(grads, x[:, None].repeat(3, 1))
