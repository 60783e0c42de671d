"""`load_state_dict`."""

import jax
import numpy as np
import pytest

import jaxshard as js
from tests.support import PIPELINED, assert_close, oracle, text_batch, tiny, wide

NAME = "transformer.h.1.attn.c_attn.weight"


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("architecture", "mesh"),
    [("GPT2LMHeadModel", PIPELINED), wide("Qwen2ForCausalLM", "pipeline=2,fsdp=2,tensor=2")],
)
def test_it_takes_pytorch_s_and_keeps_each_device_s_share(architecture, mesh):
    theirs, _ = oracle.checkpoint(architecture)
    model, ids = tiny(architecture, mesh), text_batch()["input_ids"]
    before = jax.tree.leaves(js.shardings(model))
    wrapped = {f"module.{name}": tensor for name, tensor in theirs.state_dict().items()}
    assert js.load_state_dict(model, wrapped) == ([], [])
    assert jax.tree.leaves(js.shardings(model)) == before
    assert_close(model(ids).logits, oracle.numpy(oracle.call(theirs, {"input_ids": ids}).logits))


def test_one_layer_alone_in_the_model_s_type():
    model = tiny(param_dtype="bfloat16")
    expected = js.state_dict(model) | {NAME: np.full((32, 96), 0.5, "bfloat16")}
    result = js.load_state_dict(
        model, {NAME: np.full((32, 96), 0.5), "x": np.ones(1)}, strict=False
    )
    assert result.unexpected_keys == ["x"] and {*result.missing_keys, NAME} == expected.keys()
    assert_close(js.state_dict(model), expected, 0)
    assert {array.dtype.name for array in js.state_dict(model).values()} == {"bfloat16"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({NAME: None}, "they lack 'transformer.h.1.attn.c_attn.weight'"),
        ({"other": np.ones(1)}, "nothing takes 'other'"),
        ({NAME: np.ones((96, 32))}, r"shape \(96, 32\), but the model's is \(32, 96\)"),
        ({NAME: np.ones((32, 96), "int8")}, "is int8"),
        ({NAME: np.full((32, 96), 1e6)}, "beyond float16"),
        ({NAME: [1.0]}, "is a list"),
        ({"lm_head.weight": np.ones((101, 32))}, "holds them as one"),
    ],
)
def test_what_does_not_fit_changes_nothing(change, message):
    model = tiny(param_dtype="float16")
    before = js.state_dict(model)
    arrays = {name: array + 1 for name, array in before.items()} | change
    with pytest.raises((ValueError, TypeError), match=message):
        js.load_state_dict(model, {name: a for name, a in arrays.items() if a is not None})
    assert_close(js.state_dict(model), before, 0)
