"""Other libraries' checkpoints, beside the outputs that those libraries gave."""

import argparse
import enum
import json
import shutil
import sys
import types

import jax
import numpy as np
import pytest
import transformers

import jaxshard as js
from jaxshard.cli import main
from tests.support import ROOT, assert_close

pytestmark = pytest.mark.oracle

FIXTURES = ROOT / "tests/fixtures/layouts"


@pytest.mark.parametrize(
    ("source", "flags", "outputs"),
    [
        ("sam.pth", [], ["pred_masks", "iou_scores"]),
        ("timm.pth", ["--layout", "timm", "--set", "num_attention_heads=3"], ["pooler_output"]),
        ("colossalai", ["--set", "n_head=4"], ["logits"]),
    ],
)
def test_the_same_outputs_as_the_program_that_wrote_it(source, flags, outputs, tmp_path):
    with pytest.raises(SystemExit, match="0"):
        main(["convert", str(FIXTURES / source), str(tmp_path), *flags])
    batch = dict(np.load((FIXTURES / source).with_suffix(".npz")))
    expected = {name: batch.pop(name) for name in outputs}
    found = jax.jit(lambda model: model(**batch))(js.from_pretrained(tmp_path, dtype="float32"))
    assert_close({name: found[name] for name in outputs}, expected, 1e-5)
    if source == "sam.pth":
        processor = transformers.AutoProcessor.from_pretrained(tmp_path)
        assert processor(np.zeros((9, 7, 3), "uint8"))["pixel_values"][0].shape == (3, 20, 20)


def as_megatron(folder, monkeypatch, version=3.0, **arguments):
    """ColossalAI's ranks under Megatron-LM's names, folders and pickled arguments."""
    import torch

    kind = enum.Enum("ModelType", "decoder", module="megatron")
    monkeypatch.setitem(sys.modules, "megatron", types.SimpleNamespace(ModelType=kind))
    names = {"norm1": "input_layernorm", "norm2": "post_attention_layernorm", "blocks": "layers"}
    names |= {"attn": "self_attention", "linear_1": "dense_h_to_4h", "linear_2": "dense_4h_to_h"}
    names |= {"norm": "final_layernorm"}
    for rank in range(2):
        model = {"embedding": {}, "encoder": {}}
        for name, tensor in torch.load(FIXTURES / f"colossalai/rank_{rank}.pt").items():
            first, *parts = (names.get(p, p) for p in name.split(".") if p != "module")
            if first == "embed":
                model["embedding"][parts[0]] = {"weight": tensor}
            elif first != "head":
                model["encoder"][".".join([first, *parts])] = tensor
        path = folder / f"iter_0000040/mp_rank_0{rank}/model_optim_rng.pt"
        path.parent.mkdir(parents=True, exist_ok=True)
        args = argparse.Namespace(num_attention_heads=4, model_type=kind.decoder, **arguments)
        others = {"args": args, "checkpoint_version": version, "rng": np.random.get_state()}
        torch.save({"model": {"language_model": model}, **others}, path)
    (folder / "latest_checkpointed_iteration.txt").write_text("40\n")
    return folder


def test_megatron_folders(tmp_path, monkeypatch):
    model = js.from_pretrained(as_megatron(tmp_path, monkeypatch, bias_gelu_fusion=True))
    expected = js.state_dict(js.from_pretrained(FIXTURES / "colossalai", n_head=4))
    assert_close(js.state_dict(model), expected, 0)
    assert model.config.activation_function == "gelu_new"
    trimmed = js.state_dict(js.from_pretrained(tmp_path, vocab_size=17))["transformer.wte.weight"]
    assert_close(trimmed, expected["transformer.wte.weight"][:17], 0)
    for options, message in (
        ({"version": 1.0}, "orders query_key_value"),
        ({"swiglu": 1}, "swiglu"),
        ({"version": "3"}, "has checkpoint_version = '3'"),
        ({"openai_gelu": "false"}, "has openai_gelu = 'false'"),
    ):
        with pytest.raises(ValueError, match=message):
            js.from_pretrained(as_megatron(tmp_path, monkeypatch, **options))
        with pytest.raises(ValueError, match=message):
            js.from_pretrained(tmp_path / "iter_0000040/mp_rank_00")


def test_what_the_files_cannot_say_is_asked_for(tmp_path, capsys):
    with pytest.raises(ValueError, match="--set n_head=N"):
        js.from_pretrained(FIXTURES / "colossalai")
    with pytest.raises(ValueError, match="--set num_attention_heads=N"):
        js.from_pretrained(FIXTURES / "timm.pth")
    with pytest.raises(ValueError, match="has vocab_size = '17'"):
        js.from_pretrained(FIXTURES / "colossalai", n_head=4, vocab_size="17")
    with pytest.raises(ValueError, match="takes 2 ranks, but there are 1"):
        js.from_pretrained(FIXTURES / "colossalai/rank_0.pt", n_head=4)
    shutil.copy(FIXTURES / "colossalai/rank_1.pt", tmp_path)
    with pytest.raises(FileNotFoundError, match="no file for rank 0"):
        js.from_pretrained(tmp_path, n_head=4)
    with pytest.raises(SystemExit, match="1"):
        main(["convert", str(FIXTURES / "timm.pth"), str(tmp_path / "out"), "--layout", "sam"])
    assert "The sam layout has a tensor called" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "config", "key"),
    [
        ("timm.pth", {"architecture": "vit", "pretrained_cfg": "default"}, "pretrained_cfg"),
        ("timm.pth", {"architecture": "vit", "pretrained_cfg": {"input_size": 8}}, "input_size"),
        ("sam.pth", {"model_type": "sam", "vision_config": []}, "vision_config"),
        ("sam.pth", {"model_type": "sam", "vision_config": {"patch_size": "4"}}, "patch_size"),
    ],
)
def test_a_wrong_type_beside_foreign_weights_is_named(source, config, key, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"has {key} = "):
        js.from_pretrained(shutil.copy(FIXTURES / source, tmp_path), num_attention_heads=3)


@pytest.mark.parametrize("prefix", ["", "module.model."])
def test_a_file_of_meta_s_sam2_is_named_as_such(prefix, tmp_path):
    import torch

    name = f"{prefix}sam_prompt_encoder.pe_layer.positional_encoding_gaussian_matrix"
    torch.save({"model": {name: torch.zeros(2, 8)}}, tmp_path / "tuned.pt")
    with pytest.raises(ValueError, match="SAM 2 checkpoint in Meta's layout"):
        js.from_pretrained(tmp_path / "tuned.pt")
