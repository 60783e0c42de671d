"""PEFT, the reference for adapters."""

import copy
import re

import numpy as np
from flax import nnx

import jaxshard as js
from tests.support import VOCAB, assert_close, oracle

ADDED = 3
# A tensor axis of 4 divides neither its heads nor its width, and 2 stages do not divide its layers.
ODD_SIZES = {"num_attention_heads": 6, "hidden_size": 24, "intermediate_size": 21}
ODD_SIZES |= {"num_hidden_layers": 3}
ONE_LAYER = {"num_hidden_layers": 1}


def with_lora(model, **options):
    """Adapters that change the output, and that are alike on every mesh."""
    js.add_lora(model, **{"rank": 2, "alpha": 6, "rngs": nnx.Rngs(0)} | options)
    zero = (".lora_B.weight", ".lora_embedding_A")
    ups = {name: up for name, up in js.state_dict(model).items() if name.endswith(zero)}
    drawn = {name: np.random.default_rng(0).normal(size=up.shape) / 5 for name, up in ups.items()}
    js.load_state_dict(model, drawn, strict=False)
    return model


def grown(base):
    base = copy.deepcopy(base)
    base.resize_token_embeddings(VOCAB + ADDED, mean_resizing=False)
    return base


def with_noise(base, **options):
    """A copy of `base` with adapters, in which all that trains has moved."""
    import peft
    import torch

    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | copy.deepcopy(options))
    wrapped = peft.get_peft_model(copy.deepcopy(base), config)
    for parameter in wrapped.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * parameter.requires_grad
    return wrapped.eval()


def opened(base, folder):
    import peft

    return peft.PeftModel.from_pretrained(copy.deepcopy(base), folder, is_trainable=True).eval()


def our_name(name):
    name = re.sub(r"^base_model\.model\.|\.(default|modules_to_save|base_layer)\b", "", name)
    return name.replace("magnitude_vector.weight", "magnitude_vector")


def trained(wrapped):
    return {our_name(name) for name, p in wrapped.named_parameters() if p.requires_grad}


def loss_and_grads(wrapped, batch):
    loss, grads = oracle.loss_and_grads(wrapped, batch)
    return loss, {our_name(name): grad for name, grad in grads.items()}


def logits(model, batch):
    return oracle.numpy(oracle.call(model, batch).logits)


def assert_round_trip(base, theirs, folder, batch, **options):
    """Loads PEFT's adapter, switches it off, saves it and merges it. Returns the loaded model."""
    theirs.save_pretrained(folder / "theirs")
    expected, model = logits(theirs, batch), js.from_pretrained(folder / "theirs", **options)
    assert_close(model(**batch).logits, expected)
    reference = logits(base, batch)
    assert not np.allclose(expected, reference, atol=1e-3)
    assert_close(js.without_lora(model)(**batch).logits, reference)

    js.save_lora(model, folder / "ours")
    fresh = copy.deepcopy(base)
    if len(table := fresh.get_input_embeddings().weight.data) > VOCAB:
        table[VOCAB:] = 0  # the added rows are in the adapter alone
    again = opened(fresh, folder / "ours")
    assert_close(logits(again, batch), expected)
    assert trained(again) == trained(theirs)
    assert_close(js.state_dict(js.from_pretrained(folder / "ours")), js.state_dict(model), 0)

    merged = nnx.clone(model)
    js.merge_lora(merged)
    js.save_pretrained(merged, folder / "merged")
    assert_close(logits(oracle.reopen(folder / "merged", type(base).__name__), batch), expected)
    return model
