"""The arithmetic that a step needs."""

import types

import jax
import numpy as np
import pytest
from flax import nnx
from jax.experimental.pallas import tpu as pallas_tpu

import jaxshard as js
from tests.support import SHARDED, text_batch, tiny, tpu, wide
from tests.support.machines import Tpu

BATCH = text_batch(4, 8)


def by_formula(config, passes):
    """`passes` products with each matrix, and three with half of attention's square."""
    width = config.hidden_size
    keys = width * config.num_key_value_heads // config.num_attention_heads
    layer = width * (2 * width + 2 * keys + 3 * config.intermediate_size)
    matrices = config.num_hidden_layers * layer + width * config.vocab_size
    return 2 * 4 * 8 * (passes * matrices + 3 * config.num_hidden_layers * width * 8)


@pytest.mark.each_jax
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        wide(None, {}),
        (SHARDED, {"remat": True, "scan_layers": True}),
        wide("fsdp=2,tensor=3", {"remat": True, "scan_layers": True}),
        wide("pipeline=2,context=2", {"dtype": "bfloat16"}),
    ],
)
def test_a_decoder_needs_three_forward_passes_however_it_runs(mesh, options):
    model = tiny("Qwen2ForCausalLM", mesh, config={"vocab_size": 96}, vocab_multiple=1, **options)
    batch = dict.fromkeys(("input_ids", "labels"), BATCH["input_ids"] % 96)
    assert js.flops_per_step(model, batch) == pytest.approx(by_formula(model.config, 3), rel=0.05)


def test_frozen_matrices_need_no_gradient():
    model = tiny("Qwen2ForCausalLM")
    whole = js.flops_per_step(model, BATCH)
    js.add_lora(model, rank=1, alpha=1, rngs=nnx.Rngs(0))
    assert 0.6 * whole < js.flops_per_step(model, BATCH, wrt=nnx.LoRAParam) < 0.8 * whole


def test_the_peak_goes_by_the_card(monkeypatch):
    assert js.peak_flops(js.make_mesh(data=2)) is None
    for kind, peak in (("NVIDIA H100 80GB HBM3", 989e12), ("NVIDIA H100 PCIe", 756e12)):
        monkeypatch.setattr(jax, "devices", lambda k=kind: [types.SimpleNamespace(device_kind=k)])
        np.testing.assert_allclose(js.peak_flops(), peak)


@pytest.mark.each_jax
@pytest.mark.parametrize(
    "kind",
    [f"TPU v{name}" for name in ("4", "4 lite", "5 lite", "5e", "5", "5p", "6 lite", "6e")]
    + ["TPU7x"],
)
def test_the_peak_of_a_tpu_agrees_with_jax(kind, monkeypatch):
    cores = 2 if kind in ("TPU v4", "TPU v5", "TPU v5p") else 1  # these join two cores in a device
    with jax.sharding.use_abstract_mesh(tpu.mesh("data=1", kind, cores)):
        expected = cores * pallas_tpu.get_tpu_info().bf16_ops_per_second
    monkeypatch.setattr(jax, "devices", lambda: [Tpu(kind)])
    np.testing.assert_allclose(js.peak_flops(), expected, rtol=0.005)
