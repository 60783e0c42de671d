"""Whose tokenizer a saved model or adapter has."""

import shutil
from pathlib import Path

import pytest
import tokenizers
from flax import nnx
from transformers import PreTrainedTokenizerFast

import jaxshard as js
from jaxshard.io.convert import export
from tests.support import wide
from tests.support.adapters import with_lora

FILE = "tokenizer.json"


class Tokenizer:
    def save_pretrained(self, folder):
        Path(folder, "vocab.txt").write_text("passed")


def save_model(source, target, **options):
    js.save_pretrained(js.from_pretrained(source), target, **options)


def save_adapter(source, target, **options):
    js.save_lora(with_lora(js.from_pretrained(source), targets="c_fc"), target, **options)


@pytest.mark.parametrize("save", [save_model, save_adapter, wide(export)])
def test_another_model_s_tokenizer_leaves_and_the_user_s_stays(save, saved, folder, tmp_path):
    (folder / FILE).write_text("another model's")
    save(folder, out := tmp_path / "out")
    save(saved[0], out)
    assert (out / FILE).read_text() == '{"mine": true}'
    (out / FILE).write_text("added tokens")
    save(saved[0], out)
    with pytest.raises(FileExistsError, match="another tokenizer.*overwrite=True"):
        save(folder, out)
    assert (out / FILE).read_text() == "added tokens"
    save(folder, out, overwrite=True)
    assert (out / FILE).read_text() == "another model's"


def test_overwriting_with_a_model_that_has_no_tokenizer_keeps_one_that_fits(folder):
    before, model = (folder / FILE).read_text(), js.from_pretrained(folder)
    (folder / FILE).write_text(before + " ")
    js.save_pretrained(js.from_config(model.config, rngs=nnx.Rngs(0)), folder, overwrite=True)
    assert (folder / FILE).read_text() == before + " "


def test_a_processor_that_was_saved_with_only_a_config_stays(saved, tmp_path):
    (model := js.from_pretrained(saved[0])).config.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    js.save_pretrained(model, tmp_path, overwrite=True)
    assert (tmp_path / "preprocessor_config.json").read_text() == "{}"


def test_a_tokenizer_that_is_passed_is_the_only_one(saved, folder):
    save_model(saved[0], folder, tokenizer=Tokenizer())
    assert (folder / "vocab.txt").read_text() == "passed" and not (folder / FILE).exists()
    with pytest.raises(TypeError, match="tokenizer is a str"):
        save_model(saved[0], folder, tokenizer="gpt2")


def test_an_adapter_s_chat_template_joins_its_base_s_tokenizer(saved, tmp_path):
    save_adapter(saved[0], adapter := tmp_path / "adapter", tokenizer=False)
    (adapter / "chat_template.jinja").write_text("mine")
    shutil.copy(saved[0] / "config.json", adapter)  # as some trainers do
    assert not (adapter / FILE).exists()
    export(adapter, tmp_path / "out")
    assert (tmp_path / "out/chat_template.jinja").read_text() == "mine"
    assert (tmp_path / "out" / FILE).read_text() == '{"mine": true}'


def test_a_tokenizer_saved_afterwards_keeps_its_new_pad_token(folder, tmp_path):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"old": 0, "new": 1}, "old"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="old")
    tokenizer.save_pretrained(folder)
    (folder / "special_tokens_map.json").write_text('{"pad_token": "old"}')  # of transformers 4
    save_adapter(folder, out := tmp_path / "out")
    assert PreTrainedTokenizerFast.from_pretrained(out).pad_token == "old"
    tokenizer.pad_token = "new"
    tokenizer.save_pretrained(out)
    assert PreTrainedTokenizerFast.from_pretrained(out).pad_token == "new"
