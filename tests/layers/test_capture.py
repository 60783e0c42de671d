"""Reading activations with `nnx.capture`."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxshard as js
from tests.support import PIPELINED, assert_close, config_for, text_batch, tiny
from tests.support.vision import pixels

pytestmark = pytest.mark.each_jax
IDS = text_batch(2, 6)["input_ids"]


def capture(function):
    return nnx.capture(function, nnx.Intermediate, method_outputs=nnx.Intermediate)


def test_each_layer_s_output_on_a_scanned_pipeline():
    model = tiny("Qwen2ForCausalLM", PIPELINED, remat=True, scan_layers=True)
    logits, found = nnx.jit(capture(lambda model: model(IDS).logits))(model)
    plain = nnx.jit(lambda model: model(IDS, output_hidden_states=True))(tiny("Qwen2ForCausalLM"))
    first = found["model"]["stack"]["layers"][0]
    assert_close((logits, *first["__call__"].get_value()), (plain.logits, plain.hidden_states[1]))
    assert first["mlp"]["up"]["__call__"].get_value()[0].shape == (2, 6, 48)


def test_a_model_that_compiles_itself_whole():
    model = js.from_config(config_for("SiglipVisionModel"), rngs=nnx.Rngs(0))
    _, found = nnx.eval_shape(capture(lambda model: model(pixels(1, 14))[0]), model)
    names = {".".join(map(str, path)) for path, _ in nnx.to_flat_state(found)}
    assert any(name.endswith("layers.1.mlp.up.__call__") for name in names)


def test_a_layer_of_one_s_own_sows():
    class Doubling(nnx.Module):
        def __call__(self, hidden):
            self.sow(nnx.Intermediate, "seen", hidden)
            return 2 * hidden

    stack = js.layers.LayerStack(lambda _: Doubling(), 3, rngs=nnx.Rngs(0), remat=True)
    _, found = nnx.capture(stack, nnx.Intermediate)(np.ones((1, 1, 1), "f"))
    assert [seen.item() for seen in jax.tree.leaves(found)] == [1, 2, 4]


def test_what_runs_a_copy_refuses_and_leaves_the_model_usable():
    model = tiny()
    before = js.state_dict(model)
    for call in (
        lambda model: js.value_and_grad(model, text_batch()),
        lambda model: js.generate(model, IDS),
        lambda model: model(IDS, rngs=jax.random.key(0)),
    ):
        with pytest.raises(ValueError, match="nnx.capture cannot see"):
            capture(call)(model)
        assert_close(js.state_dict(model), before, 0)
