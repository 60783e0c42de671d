"""An adapter, its base's config and its tokenizer stay in step."""

import json

import pytest
from flax import nnx

import jaxshard as js
from jaxshard.io.convert import export
from jaxshard.io.metadata import config as configs
from jaxshard.models.tokenizer_size import tokenizer_size
from tests.support import VOCAB, config_for, tiny

KNOWN = VOCAB - 4  # the table has spare rows


class Tokenizer:
    def __init__(self, size):
        self.size = size

    def save_pretrained(self, folder):
        with open(f"{folder}/vocab.json", "w") as file:
            json.dump({f"w{number}": number for number in range(self.size)}, file)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    js.save_pretrained(tiny(config={"n_layer": 1}), folder, tokenizer=Tokenizer(KNOWN))
    return folder


def resized(base, size, **options):
    model = js.from_pretrained(base, **options)
    if size:
        js.resize_token_embeddings(model, size)
    return model


def adapted(base, size=None, **options):
    model = resized(base, size, **options)
    js.add_lora(model, rank=2, alpha=2, targets=["c_fc"], rngs=nnx.Rngs(0))
    return model


def tokens_in(folder):
    path = folder / "vocab.json"
    return len(json.loads(path.read_text())) if path.exists() else None


@pytest.mark.parametrize("named", [None, False])
def test_load_lora_refuses_another_arithmetic(base, named, tmp_path):
    free = {"resid_pdrop": 0.3, "pad_token_id": 7}
    js.save_lora(adapted(base, layer_norm_epsilon=0.5, **free), tmp_path, base=named)
    model = js.from_pretrained(base)
    with pytest.raises(ValueError, match=r"was 0.5 and is 1e-05.*=\['layer_norm_epsilon'\]"):
        js.load_lora(model, tmp_path)
    js.load_lora(model, tmp_path, allow_changes=["layer_norm_epsilon"])
    js.load_lora(js.from_pretrained(base, layer_norm_epsilon=0.5), tmp_path)


def test_overrides_are_compared_in_any_spelling():
    config = config_for("Qwen2ForCausalLM")
    theta = config.rope_parameters["rope_theta"]
    assert not configs.conflicting_fields(
        config, {"rope_theta": theta, "num_labels": 5, "n_inner": 3}
    )
    assert configs.conflicting_fields(config, {"rope_theta": 7}) == {
        "rope_parameters.rope_theta": (7, theta)
    }


def test_load_lora_takes_on_the_tokenizer_and_the_end_token(base, tmp_path):
    trained = adapted(base, size := KNOWN + 2)
    assert trained.get_input_embeddings().tokens.ids == (KNOWN, KNOWN + 1)
    trained.generation_config.eos_token_id = size - 1
    js.save_lora(trained, tmp_path / "first", tokenizer=Tokenizer(size))
    model = resized(base, size)
    model.generation_config.max_new_tokens = 9
    clone = nnx.clone(model)
    js.load_lora(model, tmp_path / "first")
    assert tokenizer_size(clone.origin.files) == KNOWN
    js.save_lora(model, tmp_path / "second")
    js.merge_lora(model)
    js.save_pretrained(model, tmp_path / "merged")
    for folder in (tmp_path / "second", tmp_path / "merged"):
        settings = json.loads((folder / "generation_config.json").read_text())
        assert (settings["eos_token_id"], settings["max_new_tokens"]) == (size - 1, 9)
        assert tokens_in(folder) == size


def test_a_tokenizer_without_the_added_tokens_is_left_out(base, tmp_path):
    model, adapter, out = adapted(base, size := KNOWN + 2), tmp_path / "adapter", tmp_path / "out"
    for save in (lambda: js.save_lora(model, adapter), lambda: export(adapter, out)):
        with pytest.warns(UserWarning, match="no tokenizer. Pass yours"):
            save()
    assert tokens_in(adapter) is tokens_in(out) is None
    Tokenizer(size).save_pretrained(adapter)
    js.save_lora(model, adapter)
    assert tokens_in(adapter) == size
    with pytest.warns(UserWarning, match="only if the new rows are padding"):
        js.save_pretrained(resized(base, 104), tmp_path / "padded")
    js.save_pretrained(resized(base, KNOWN), tmp_path / "trimmed")
    assert tokens_in(tmp_path / "padded") == tokens_in(tmp_path / "trimmed") == KNOWN


def test_tokens_in_spare_rows_do_not_stay_frozen_unsaid(base, tmp_path):
    model = adapted(base)
    with pytest.raises(ValueError, match="Resize before add_lora"):
        js.resize_token_embeddings(model, KNOWN + 2)
    with pytest.warns(UserWarning, match="ids 97 to 98, whose rows did not train"):
        js.save_lora(model, tmp_path, tokenizer=Tokenizer(KNOWN + 2))
    assert (tmp_path / "adapter_model.safetensors").exists()


VOCABULARY, PIECES = (
    {"vocab.json": b'{"a": 0, "b": 1}'},
    b"\n\x01\n\n\x80\x01" + bytes(128) + b"\x12",
)
DECODER = {"tokenizer_config.json": b'{"added_tokens_decoder": {"0": {}, "4": {}}}'}


@pytest.mark.parametrize(
    ("files", "size"),
    [
        (VOCABULARY | {"added_tokens.json": b'{"c": 2}'}, 3),
        (VOCABULARY | DECODER, 5),
        (DECODER, None),
        ({"vocab.txt": b"a\nb\n"}, 2),
        ({"spiece.model": PIECES, "tokenizer_config.json": b'{"extra_ids": 100}'}, 102),
        ({"vocab.json": b"[]"}, None),
    ],
)
def test_tokens_are_counted_in_any_files(files, size):
    assert tokenizer_size(files) == size
