"""Whole models with both TPU kernels in the interpreter, beside the same on plain XLA."""

import dataclasses

import jax
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.kernels.ragged_dot.backends import RAGGED_DOT
from jaxshard.kernels.selection import Backend
from tests.support import (
    CONTEXT,
    EXPERTS,
    PIPELINED,
    SHARDED,
    assert_close,
    loss_and_grads,
    text_batch,
    tiny,
    wide,
)

MODEL = "GptOssForCausalLM"  # it has a window, sinks, grouped heads, and experts with biases


def with_tpu_kernels(model, monkeypatch):
    megablox = dataclasses.replace(RAGGED_DOT["megablox"], platform="cpu")
    monkeypatch.setattr(RAGGED_DOT, "backends", [megablox])
    monkeypatch.setattr(Backend, "error", lambda *_: 0.0)
    model.set_attributes(implementation="splash", interpret=True, raise_if_not_found=False)
    return model


@pytest.mark.each_jax
@pytest.mark.parametrize(
    ("mesh", "options", "step"),
    [
        pytest.param(PIPELINED, {"remat": True}, {"microbatches": 2}, marks=pytest.mark.slow),
        wide(SHARDED, {}, {"microbatches": 2}),
        wide(EXPERTS, {"remat": "selective"}, {}),
        wide(CONTEXT, {}, {}),
    ],
)
def test_loss_and_gradients(mesh, options, step, monkeypatch):
    batch = text_batch()
    batch["attention_mask"][3], batch["labels"][3] = 0, -100
    expected = loss_and_grads(tiny(MODEL), batch)
    model = with_tpu_kernels(tiny(MODEL, mesh, **options), monkeypatch)
    program = str(jax.make_jaxpr(lambda m: js.value_and_grad(nnx.clone(m), batch, **step))(model))
    assert "splash_mha_dkv" in program and "tgmm" in program
    assert_close(loss_and_grads(model, batch, **step), expected)


@pytest.mark.wide
def test_prompts_in_pieces_over_a_cache(monkeypatch):
    batch = text_batch(4)
    ids, mask = batch["input_ids"], batch["attention_mask"][:, ::-1]
    expected = tiny(MODEL)(ids, mask).logits[:, 6:]
    model = with_tpu_kernels(tiny(MODEL), monkeypatch)
    cache = model(ids[:, :6], mask[:, :6], cache=model.init_cache(4, 16)).cache
    found, is_real = model(ids[:, 6:], mask[:, 6:], cache=cache).logits, mask[:, 6:] == 1
    assert_close(found[is_real], expected[is_real])
