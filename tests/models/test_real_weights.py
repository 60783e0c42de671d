"""Published checkpoints beside PyTorch. A failed download fails the test."""

import functools

import numpy as np
import pytest
import transformers
from flax import nnx

import jaxshard as js
from tests.support import assert_close, bytes_by_device, mesh_of, oracle, wide

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The quick brown fox jumps over the lazy dog.", "A mesh has axes."]


@functools.cache
def expected(name):
    import torch

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="np")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    positions = np.maximum(batch["attention_mask"].cumsum(1) - 1, 0)
    return batch, oracle.numpy(oracle.call(model, {**batch, "position_ids": positions}).logits)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        (GPT2, None),
        wide(GPT2, "data=2,tensor=4"),
        wide(SMOL, None),
        wide(SMOL, "tensor=2,pipeline=4"),
    ],
)
def test_logits(name, mesh):
    batch, logits = expected(name)
    model = js.from_pretrained(name, mesh=mesh_of(mesh), param_dtype="float32")
    found = nnx.jit(lambda model, batch: model(**batch).logits)(model, dict(batch))
    real = batch["attention_mask"] == 1
    assert_close(np.asarray(found)[real], logits[real])


@pytest.mark.wide
def test_a_device_holds_a_quarter_of_gpt2():
    model = js.from_pretrained(GPT2, mesh=js.make_mesh(tensor=4))
    held, table = bytes_by_device(nnx.state(model, nnx.Param)), js.summary(model)
    assert table.parameters == 124_439_808
    assert held == dict.fromkeys(range(4), table.bytes_per_device)
    assert table.bytes_per_device <= 0.27 * 4 * table.parameters
