"""A model made of several parts returns the sums of all its stacks, and adds "loss" to its loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.layers import LayerOutput, LayerStack, Sums
from jaxshard.models.samples import sample_batch
from tests.support import config_for

INSTRUCTED = "InstructBlipForConditionalGeneration"
RETRIEVAL = "Blip2ForImageTextRetrieval"


class Counted(nnx.Module):
    """Wraps a layer's attention. Each call adds 1 to the sum `name`, and `penalty` to "loss"."""

    def __init__(self, attention, name, penalty):
        self.attention, self.name, self.penalty = attention, name, nnx.Param(penalty)

    def __call__(self, *args, **inputs):
        output = LayerOutput.of(self.attention(*args, **inputs), inputs)
        return output.replace(sums=Sums({"loss": self.penalty[...], self.name: 1.0}))


def count_calls(model, penalty=1.0):
    """Makes each stack return a sum under the name of the model's attribute that holds it."""
    for path, stack in list(nnx.iter_modules(model)):
        if isinstance(stack, LayerStack):
            for layer in stack:
                layer.attention = Counted(layer.attention, path[0], jnp.asarray(penalty))
    return model


@functools.cache
def blank(architecture):
    """A model whose weights are zeros, which takes no compiling, and a batch for it."""
    shapes = jax.eval_shape(lambda: js.from_config(config_for(architecture), rngs=nnx.Rngs(0)))
    model = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), shapes)
    return model, sample_batch(model, 2, 5)


def whole(model, batch, **switches):
    return model(**batch, **switches)


@pytest.mark.parametrize(
    ("architecture", "call", "stacks"),
    [
        ("SiglipModel", whole, {"text_model", "vision_model"}),
        ("SiglipModel", lambda m, b: m.get_text_features(b["input_ids"]), {"text_model"}),
        ("SiglipModel", lambda m, b: m.get_image_features(b["pixel_values"]), {"vision_model"}),
        ("SiglipTextModel", whole, {"stack"}),
        ("SiglipForImageClassification", whole, {"vision_model"}),
        ("SamModel", whole, {"vision_encoder"}),
        ("Sam2Model", whole, {"vision_encoder"}),
        ("Blip2Model", lambda m, b: m.get_image_features(b["pixel_values"]), {"vision_model"}),
        ("Blip2Model", lambda m, b: m.get_text_features(b["labels"]), {"language_model"}),
        (
            "Blip2ForConditionalGeneration",
            lambda m, b: m.get_image_features(b["pixel_values"]),
            {"vision_model", "qformer"},
        ),
        (INSTRUCTED, whole, {"vision_model", "qformer", "language_model"}),
        (
            RETRIEVAL,
            functools.partial(whole, use_image_text_matching_head=True),
            {"vision_model", "qformer"},
        ),
    ],
)
def test_an_output_has_the_sums_of_every_stack_that_ran(architecture, call, stacks):
    model, batch = blank(architecture)
    output = jax.eval_shape(lambda model: call(count_calls(model), batch), model)
    assert set(output.sums) == {"loss", *stacks}


def test_retrieval_counts_both_passes_through_the_q_former():
    model, batch = blank(RETRIEVAL)
    sums = jax.jit(lambda model: count_calls(model)(**batch).sums)(model)
    assert sums == {"vision_model": 2, "qformer": 2 * 4, "loss": 10}


@pytest.mark.parametrize(
    ("architecture", "switches", "layers"),
    [
        ("SiglipModel", {"return_loss": True}, 2 + 2),
        ("SiglipForImageClassification", {}, 2),
        ("SamModel", {}, 4),
        ("Sam2Model", {}, 6),
        (INSTRUCTED, {}, 2 + 4 + 2),
    ],
)
def test_the_sum_called_loss_reaches_the_loss(architecture, switches, layers):
    model, batch = blank(architecture)

    # The derivative by the penalty counts the layers. It depends on no weight, so the compiler
    # drops the model's arithmetic.
    def loss_sum(penalty, model):
        return count_calls(nnx.clone(model), penalty)(**batch, **switches).loss_sum

    assert jax.jit(jax.grad(loss_sum))(1.0, model) == layers
