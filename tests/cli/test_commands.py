"""The command line and the scripts, run as a user runs them."""

import re

import pytest
import transformers
from safetensors.numpy import load_file

import jaxshard as js
from jaxshard.cli import main
from tests.support import assert_close, run_python, tiny
from tests.support.text import language_model_folder


def test_the_scripts_convert_and_export(tmp_path):
    model = tiny("Qwen2ForCausalLM")
    js.save_pretrained(model, tmp_path / "hf")
    mesh = ("--mesh", "tensor=2", "--simulate", "2")
    shown = run_python(
        "convert/hf_to_jax.py", tmp_path / "hf", tmp_path / "jax", *mesh, JAX_NUM_CPU_DEVICES=None
    )
    assert re.search(r"q_proj.weight .* -, -, tensor", shown.stdout)
    run_python("convert/jax_to_hf.py", tmp_path / "jax", tmp_path / "back", "--dtype", "float16")
    expected = {name: value.astype("float16") for name, value in js.state_dict(model).items()}
    assert_close(load_file(tmp_path / "back/model.safetensors"), expected, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["convert", "./no\x1bwhere", "out"], r"There is no folder './no\x1bwhere'"),
        (["export", ".", "out"], "has no config.json"),
        (["convert", ".", "out", "--dtype", "int4"], "float32, bfloat16 or float16"),
        (["convert", ".", "out", "--mesh", "tensor=16"], "needs 16 devices"),
    ],
)
def test_a_failure_is_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 1
    assert line.startswith("Error: ") and message in line
    assert not list(tmp_path.iterdir())


def test_generate_streams_and_chats(tmp_path, capsys):
    source, _ = language_model_folder(tmp_path)
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(source),
        js.from_pretrained(source),
    )
    for flags, prompt, shown_from in (([], "so it", 0), (["--chat"], "Qso itA", 7)):
        with pytest.raises(SystemExit) as stopped:
            main(["generate", str(source), "--prompt", "so it", "--max-new-tokens", "9", *flags])
        ids = js.generate(model, **tokenizer([prompt], return_tensors="np"), max_new_tokens=9)
        expected = tokenizer.decode(ids[0, shown_from:], skip_special_tokens=True)
        assert len(expected) > len(prompt) - shown_from
        assert (stopped.value.code, capsys.readouterr().out) == (0, expected + "\n")


def test_help_needs_no_jax():
    result = run_python("-X", "importtime", "-m", "jaxshard", "--help")
    assert "convert" in result.stdout and "export" in result.stdout
    assert not re.search(r"\| +jax$", result.stderr, re.M)


def test_the_example_lowers_the_loss_and_writes_a_model(tmp_path):
    source, text = language_model_folder(tmp_path, encoding="utf-16")
    options = ("--model", source, "--text", text, "--out", tmp_path / "out", "--length", 24)
    result = run_python(
        "examples/finetune.py", *options, "--learning-rate", 0.01, JAX_NUM_CPU_DEVICES=None
    )
    assert "'data': 2" in result.stdout and "'tensor': 2" in result.stdout
    losses = [float(loss) for loss in re.findall(r"fixed batches: (\S+)", result.stdout)]
    assert losses[-1] < losses[0] / 2
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (
        source / "tokenizer.json"
    ).read_bytes()
    assert type(js.from_pretrained(tmp_path / "out")) is js.GPT2LMHeadModel
