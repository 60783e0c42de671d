"""`check_output_folder` refuses, before the training, what saving would refuse after it."""

import pytest
from flax import nnx

import jaxshard as js
from tests.support import tiny


@pytest.mark.parametrize("has_adapters", [False, True])
def test_it_agrees_with_saving_and_writes_nothing(has_adapters, saved, tmp_path):
    model, save = js.from_pretrained(saved[0]), js.save_pretrained
    if has_adapters:
        save = js.save_lora
        js.add_lora(model, rank=2, alpha=4, rngs=nnx.Rngs(0))
    (tmp_path / "train.log").touch()
    for folder in (tmp_path, tmp_path / "train.log", tmp_path / "train.log/inside"):
        for action in (js.check_output_folder, save):
            with pytest.raises(OSError, match="train.log"):
                action(model, folder)
    js.check_output_folder(model, tmp_path / "new/folder")
    assert [path.name for path in tmp_path.iterdir()] == ["train.log"]
    save(model, tmp_path / "new/folder")
    js.check_output_folder(model, tmp_path / "new/folder")


def test_the_source_and_a_base_that_is_only_in_memory(saved, tmp_path):
    with pytest.raises(FileExistsError, match="the source itself"):
        js.check_output_folder(js.from_pretrained(saved[0]), saved[0])
    js.add_lora(model := tiny(), rank=2, alpha=4, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="only in memory"):
        js.check_output_folder(model, tmp_path)
