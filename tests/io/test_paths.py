"""Odd paths, URLs, and text from files in messages."""

import json
import os
import traceback
from pathlib import Path

import pytest
from flax import nnx

import jaxshard as js
from jaxshard.cli import main
from jaxshard.io.convert import convert, export
from tests.support import assert_close, run_python, tiny, wide
from tests.support.steps import Tables, holds, saved_steps

ODD = ["lr=[1e-4] {a,b}*? café", wide("~old/logs:/a|b#%41\n")]
NOT_FOR_TENSORSTORE = ["a\\b", "x.__lock", "caf\udce9"]


@pytest.fixture(scope="module")
def adapted():
    js.add_lora(model := tiny(), rank=1, alpha=1, rngs=nnx.Rngs(0))
    return model


@pytest.mark.parametrize("name", ODD)
def test_any_path_works_for_every_format(name, saved, adapted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = f"{name}/../{Path(name).name}/model"
    os.makedirs(name)
    export(saved[0], folder, max_shard_size="60KB")
    for rewrite in (convert, convert, export):
        rewrite(folder, folder, overwrite=True)
        assert_close(js.state_dict(model := js.from_pretrained(folder)), saved[1], 0)
    js.save_lora(adapted, f"{name}/adapter", base=folder)
    js.load_lora(model, f"{name}/adapter")
    saved_steps(f"{name}/steps", 1, 2, keep=1)
    assert js.Checkpoints(f"{name}/steps").restore(tables := Tables())[0] == 2 and holds(tables, 2)
    assert os.listdir() == [name.partition("/")[0]]


@pytest.mark.parametrize("name", NOT_FOR_TENSORSTORE)
def test_a_path_that_tensorstore_would_misread_is_refused_by_it_alone(name, saved, tmp_path):
    export(saved[0], folder := tmp_path / name)
    for call in (lambda: saved_steps(folder, 1), lambda: convert(folder, folder, overwrite=True)):
        with pytest.raises(ValueError, match="cannot take. Rename the folder"):
            call()
    assert os.listdir(tmp_path) == [name]
    assert_close(js.state_dict(js.from_pretrained(folder)), saved[1], 0)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    saved_steps("~/steps", 1)
    assert js.Checkpoints(tmp_path / "steps").steps == [1]


@pytest.mark.oracle
@pytest.mark.parametrize("name", ODD)
def test_any_path_works_for_pytorch_s_files(name, saved, tmp_path):
    import torch

    (tmp_path / name).mkdir(parents=True)
    (tmp_path / name / "config.json").write_bytes((saved[0] / "config.json").read_bytes())
    with (tmp_path / name / "pytorch_model.bin").open("wb") as file:
        torch.save({key: torch.tensor(value) for key, value in saved[1].items()}, file)
    assert_close(js.state_dict(js.from_pretrained(tmp_path / name)), saved[1], 0)


@pytest.mark.parametrize(
    "url", ["gs://bucket/x", Path("s3://bucket/x"), "store://x", "HTTPS://x/y"]
)
def test_a_url_is_never_taken_for_a_folder(url, saved, adapted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: js.save_pretrained(tiny(), url),
        lambda: js.save_lora(adapted, url),
        lambda: js.load_lora(tiny(), url),
        lambda: js.from_pretrained(url),
        lambda: export(saved[0], url),
        lambda: js.plan(url, devices=8, batch=8, length=8),
    ):
        with pytest.raises(ValueError, match="://.* is a URL"):
            call()
    with pytest.raises(SystemExit):
        main(["convert", str(saved[0]), str(url)])
    with pytest.raises(ValueError, match="Give a local path, gs:// or s3://"):
        js.Checkpoints("az://bucket/x")
    assert not os.listdir()


@pytest.mark.wide
def test_the_example_refuses_a_url_before_it_trains():
    result = run_python("examples/finetune.py", "--out", "gs://bucket/x", check=False)
    assert result.returncode == 2 and "is a URL" in result.stderr


def test_what_an_earlier_release_wrote_under_a_url_s_name_still_opens(saved, tmp_path, monkeypatch):
    export(saved[0], tmp_path / "gs:/bucket/x")
    monkeypatch.chdir(tmp_path)
    assert_close(js.state_dict(js.from_pretrained("./gs:/bucket/x")), saved[1], 0)


ESCAPE = "\x1b]0;owned\x07\x9b2J"


@pytest.mark.parametrize(
    "fields",
    [
        *({key: ESCAPE} for key in ("model_type", "n_head", "activation_function", "dtype")),
        {"architectures": [ESCAPE]},
        {"id2label": {ESCAPE: ESCAPE}},
        {"quantization_config": {"quant_method": ESCAPE}},
    ],
)
def test_a_file_s_text_cannot_steer_the_terminal(fields, folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    with pytest.raises(ValueError) as caught:
        js.from_pretrained(folder)
    assert not set("".join(traceback.format_exception(caught.value))) & set("\x1b\x07\x9b")
