"""Checkpoints of the models that see: in and out, without the tower, and with adapters."""

import json
import shutil

import numpy as np
import optax
import pytest
import transformers
from flax import nnx
from safetensors.numpy import load_file, save_file

import jaxshard as js
from jaxshard.io.convert import convert, export
from jaxshard.io.verify import verify
from tests.support import ROOT, adapters, assert_close, loss_and_grads, oracle, wide, wide_but
from tests.support.seeing import (
    IMAGE,
    QWEN2_5,
    QWEN3,
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN3_MOE,
    QWENS,
    SMOLVLM,
    VIDEO,
    prompts_of,
    seeing_batch,
)

pytestmark = pytest.mark.oracle

FAMILIES = (SMOLVLM, *QWENS)
TEXT = {"input_ids": np.random.default_rng(0).integers(3, 90, (2, 7))}


def tensors_in(folder):
    return load_file(f"{folder}/model.safetensors")


def rewritten(source, folder, change):
    shutil.copytree(source, folder)
    save_file(change(tensors_in(source)), folder / "model.safetensors", {"format": "pt"})
    return folder


def as_published(tensors):
    """Qwen3-VL-MoE's tensors from transformers 5, with the experts' inputs first."""
    return {n: t.swapaxes(1, 2).copy() if "experts" in n else t for n, t in tensors.items()}


def as_saved(architecture, folder):
    return (as_published if architecture == QWEN3_MOE else dict)(tensors_in(folder))


@pytest.mark.parametrize("tied", [wide(False), True])
@pytest.mark.parametrize("architecture", wide_but([QWEN2_5], FAMILIES))
def test_round_trips_are_exact(architecture, tied, tmp_path):
    theirs, folder = oracle.checkpoint(architecture, tie_word_embeddings=tied)
    convert(folder, tmp_path / "converted")
    export(tmp_path / "converted", tmp_path / "exported")
    js.save_pretrained(js.from_pretrained(tmp_path / "converted"), tmp_path / "saved")
    assert_close(tensors_in(tmp_path / "exported"), tensors_in(folder), 0)
    assert_close(tensors_in(tmp_path / "saved"), as_saved(architecture, folder), 0)
    for name in ("exported", "saved"):
        again = oracle.reopen(tmp_path / name, architecture)
        assert_close(adapters.logits(again, TEXT), adapters.logits(theirs, TEXT), 1e-5)


@pytest.mark.parametrize("architecture", wide_but([QWEN3_5], FAMILIES))
def test_a_text_only_load_skips_the_tower_and_an_export_keeps_it(architecture, tmp_path):
    theirs, folder = oracle.checkpoint(architecture)
    cls = getattr(js, architecture).language_class
    model = js.from_pretrained(folder, cls=cls.__name__)
    assert type(model) is cls and not [name for name in js.state_dict(model) if "vis" in name]
    assert_close(model(**TEXT).logits, adapters.logits(theirs, TEXT))
    model.model.norm.scale[...] += 1
    js.save_pretrained(model, tmp_path)
    saved, source = tensors_in(tmp_path), as_saved(architecture, folder)
    (changed,) = (name for name in source if not np.array_equal(saved[name], source[name]))
    assert changed.endswith("model.norm.weight") and saved.keys() == source.keys()
    assert_close(adapters.logits(oracle.reopen(tmp_path, architecture), TEXT), model(**TEXT).logits)
    assert type(js.from_pretrained(tmp_path)).__name__ == architecture


@pytest.mark.wide
def test_a_text_only_load_takes_other_heads_and_adapters(tmp_path):
    _, folder = oracle.checkpoint(QWEN3_5)
    with pytest.warns(match="head is new"):
        scorer = js.from_pretrained(
            folder, cls="Qwen3_5TextForSequenceClassification", num_labels=3
        )
    assert scorer(**TEXT).logits.shape == (2, 3)
    model = adapters.with_lora(js.from_pretrained(folder, cls=js.Qwen3_5ForCausalLM))
    js.save_lora(model, tmp_path / "adapter")
    expected = model(**TEXT).logits
    assert_close(js.from_pretrained(tmp_path / "adapter")(**TEXT).logits, expected)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_close(adapters.logits(adapters.opened(base, tmp_path / "adapter"), TEXT), expected)
    base.save_pretrained(tmp_path / "text")  # with the names that it was loaded from
    assert_close(js.from_pretrained(tmp_path / "text")(**TEXT).logits, adapters.logits(base, TEXT))
    export(tmp_path / "adapter", tmp_path / "merged")
    assert_close(adapters.logits(oracle.reopen(tmp_path / "merged", QWEN3_5), TEXT), expected)


@pytest.mark.wide
def test_a_tower_that_is_ignored_leaves_a_text_model(tmp_path):
    theirs, folder = oracle.checkpoint(QWEN3_5)
    model = js.from_pretrained(folder, cls="Qwen3_5ForCausalLM", ignore_tensors="model.visual.*")
    js.save_pretrained(model, tmp_path)
    again = oracle.reopen(tmp_path, "Qwen3_5ForCausalLM")
    assert_close(adapters.logits(again, TEXT), adapters.logits(theirs, TEXT))


@pytest.mark.wide
@pytest.mark.parametrize("cls", [None, "Qwen3_5ForCausalLM"])
def test_the_head_that_drafts_tokens_is_carried(cls, tmp_path):
    draft = {"mtp.fc.weight": np.ones((2, 3), "f")}
    source = rewritten(oracle.checkpoint(QWEN3_5)[1], tmp_path / "source", lambda t: t | draft)
    js.save_pretrained(js.from_pretrained(source, cls=cls), tmp_path / "saved")
    assert_close(tensors_in(tmp_path / "saved"), tensors_in(source), 0)


@pytest.mark.parametrize("cls", [None, wide("Qwen3VLMoeForCausalLM")])
@pytest.mark.parametrize("width", [12, wide(16), wide(32)])  # the last two make a tensor square
def test_experts_in_the_published_layout(width, cls, tmp_path):
    theirs, folder = oracle.checkpoint(QWEN3_MOE, text={"moe_intermediate_size": width})
    source = rewritten(folder, tmp_path / "published", as_published)
    convert(source, tmp_path / "converted")
    export(tmp_path / "converted", tmp_path / "exported")
    assert_close(tensors_in(tmp_path / "exported"), tensors_in(source), 0)
    model = js.from_pretrained(source, cls=cls)
    assert_close(js.state_dict(model), js.state_dict(js.from_pretrained(folder, cls=cls)), 0)
    js.save_pretrained(model, tmp_path / "saved")
    assert_close(tensors_in(tmp_path / "saved"), tensors_in(source if width == 12 else folder), 0)
    again = oracle.reopen(tmp_path / "saved", QWEN3_MOE)
    assert_close(adapters.logits(again, TEXT), adapters.logits(theirs, TEXT), 1e-5)


@pytest.mark.wide
def test_merged_experts_and_those_without_a_tower_are_saved_as_published(tmp_path):
    _, folder = oracle.checkpoint(QWEN3_MOE)
    model = adapters.with_lora(js.from_pretrained(folder), targets=["gate_up_proj"])
    js.save_lora(model, tmp_path / "adapter")
    export(tmp_path / "adapter", tmp_path / "merged")
    js.merge_lora(model)
    assert_close(tensors_in(tmp_path / "merged"), as_published(js.state_dict(model)), 1e-6)
    text = js.from_pretrained(folder, cls="Qwen3VLMoeForCausalLM", ignore_tensors="*visual.*")
    js.save_pretrained(text, tmp_path / "text")
    assert_close(js.state_dict(js.from_pretrained(tmp_path / "text")), js.state_dict(text), 0)


@pytest.mark.parametrize("architecture", [wide(name) for name in FAMILIES])
def test_adapters_go_both_ways(architecture, tmp_path):
    _, folder = oracle.checkpoint(architecture)
    base, batch = oracle.reopen(folder, architecture), seeing_batch(architecture)
    # With a larger alpha, a change in the weights' last bit moves PyTorch's gradients by 2e-4.
    options = {"target_modules": "all-linear", "task_type": "CAUSAL_LM", "lora_alpha": 2}
    theirs = adapters.with_noise(base, **options)
    unpadded = prompts_of(seeing_batch(architecture, [[(1, 2, 2), (2, 1, 1)]]))
    model = adapters.assert_round_trip(base, theirs, tmp_path, unpadded)
    assert_close(loss_and_grads(model, batch), adapters.loss_and_grads(theirs, batch))
    ours = js.state_dict(nnx.state(adapters.with_lora(js.from_pretrained(folder)), nnx.LoRAParam))
    # In these families, PEFT's "all-linear" passes over the experts, and must be given their names.
    assert {name for name in ours if ".experts." not in name} == adapters.trained(theirs)
    if "Moe" in architecture:
        experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        theirs = adapters.with_noise(base, **options, target_parameters=experts)
        model = adapters.assert_round_trip(base, theirs, tmp_path / "experts", unpadded)
        assert js.state_dict(nnx.state(model, nnx.LoRAParam)).keys() == ours.keys()


@pytest.mark.wide
def test_an_adapter_with_the_names_that_qwen2_5_vl_first_had(tmp_path):
    _, folder = oracle.checkpoint(QWEN2_5)
    theirs = adapters.with_noise(oracle.reopen(folder, QWEN2_5), target_modules=["q_proj"])
    theirs.save_pretrained(tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    save_file({n.replace("language_model.", ""): t for n, t in load_file(path).items()}, path)
    batch = seeing_batch(QWEN2_5)
    assert_close(js.from_pretrained(tmp_path)(**batch).loss, oracle.call(theirs, batch).loss.item())


@pytest.mark.wide
def test_a_head_that_an_adapter_unties_is_exported_untied(tmp_path):
    model = js.from_pretrained(oracle.checkpoint(QWEN3, tie_word_embeddings=True)[1])
    js.merge_lora(adapters.with_lora(model, targets=["lm_head"]))
    js.resize_token_embeddings(model, 104)
    js.save_pretrained(model, tmp_path)
    assert_close(adapters.logits(oracle.reopen(tmp_path, QWEN3), TEXT), model(**TEXT).logits)


@pytest.mark.parametrize("architecture", [wide(SMOLVLM), wide(QWEN3_MOE), wide(QWEN3_5)])
def test_a_quantised_run_is_saved_and_restored(architecture, tmp_path):
    theirs, folder = oracle.checkpoint(architecture)

    def trainee(seed):
        model = js.from_pretrained(folder, quantize="int8")
        js.add_lora(model, rank=2, alpha=2, rngs=nnx.Rngs(seed))
        return model, nnx.Optimizer(model, optax.sgd(0.05), wrt=nnx.LoRAParam)

    first, second, batch = trainee(0), trainee(1), seeing_batch(architecture)
    loss, grads = js.value_and_grad(first[0], batch)
    assert 0 < abs(loss / oracle.call(theirs, batch).loss.item() - 1) < 0.02
    first[1].update(first[0], grads)
    with js.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, *first)
        checkpoints.restore(*second)
    assert js.value_and_grad(second[0], batch)[0] == js.value_and_grad(first[0], batch)[0] < loss


@pytest.mark.parametrize(
    "architecture", [wide(SMOLVLM), wide(QWEN2_5), wide(QWEN3), wide(QWEN3_5_MOE)]
)
def test_verify_compares_every_layer(architecture):
    found = verify(oracle.checkpoint(architecture)[1], None, None, "float32")
    assert {"embeddings", "layer 0", "logits"} <= {difference.place for difference in found}
    assert max(difference.error for difference in found) < 1e-4


_SHRUNK = {"vocab_size": 101, "hidden_size": 128, "intermediate_size": 16, "num_hidden_layers": 2}
_SHRUNK |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_experts": 9}
_SHRUNK |= {"moe_intermediate_size": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
_SHRUNK |= {"layer_types": ["linear_attention", "full_attention"], "eos_token_id": 2}
_SHRUNK |= {"depth": 2, "num_heads": 4, "out_hidden_size": 128, "fullatt_block_indexes": [1]}
_SHRUNK |= {"patch_size": 2, "window_size": 8, "image_token_id": IMAGE, "video_token_id": VIDEO}
_SHRUNK |= {"bos_token_id": 1, "dtype": "float32", "torch_dtype": "float32"}


def shrunk(fields):
    smaller = {
        k: shrunk(v) if k.endswith("_config") else _SHRUNK.get(k, v) for k, v in fields.items()
    }
    return smaller | {key: [0] for key in ["deepstack_visual_indexes"] if fields.get(key)}


@pytest.mark.wide
@pytest.mark.parametrize(
    "name", ["qwen2.5-vl-3b", "qwen3-vl-30b-a3b", "qwen3.5-4b", "qwen3.5-122b-a10b"]
)
def test_a_published_config_with_its_sizes_shrunk(name, tmp_path):
    fields = shrunk(json.loads((ROOT / f"tests/fixtures/published/{name}.json").read_text()))
    (architecture,) = fields["architectures"]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    theirs = oracle.randomise(getattr(transformers, architecture)(config), 0.1)
    theirs.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(fields))
    model = js.from_pretrained(tmp_path, text_config={"use_cache": False})
    batch = seeing_batch(architecture)
    expected = oracle.call(theirs, batch).loss.item()
    assert_close(model(**batch).loss, expected)
    js.save_pretrained(model, tmp_path / "saved")
    assert_close(
        oracle.call(oracle.reopen(tmp_path / "saved", architecture), batch).loss.item(), expected
    )
