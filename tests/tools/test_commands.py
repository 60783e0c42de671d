"""The command line and the scripts, run as a user runs them."""

import re
import runpy
import shutil
import sys

import pytest
import transformers
from safetensors.numpy import load_file

import jaxshard as js
from jaxshard.cli import main
from tests.support import ROOT, assert_close, oracle, run_python, tiny
from tests.support.blip2 import INSTRUCTED
from tests.support.files import rewrite
from tests.support.text import language_model_folder


@pytest.mark.wide
def test_the_scripts_convert_and_export(tmp_path, monkeypatch):
    model = tiny("Qwen2ForCausalLM")
    js.save_pretrained(model, tmp_path / "hf")
    mesh = ("--mesh", "tensor=2", "--simulate", "2")
    shown = run_python(
        "convert/hf_to_jax.py", tmp_path / "hf", tmp_path / "jax", *mesh, JAX_NUM_CPU_DEVICES=None
    )
    assert re.search(r"q_proj.weight .* -, tensor", shown.stdout)
    arguments = [str(tmp_path / "jax"), str(tmp_path / "back"), "--dtype", "float16"]
    monkeypatch.setattr(sys, "argv", ["jax_to_hf.py", *arguments])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "convert/jax_to_hf.py"), run_name="__main__")
    expected = {name: value.astype("float16") for name, value in js.state_dict(model).items()}
    assert_close(load_file(tmp_path / "back/model.safetensors"), expected, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["convert", "./no\x1bwhere", "out"], r"There is no folder './no\x1bwhere'"),
        (["convert", ".", "out", "--set", "n_head"], "Write it like n_head=16"),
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
    rewrite(source, lambda t: t | {"v_head.bias": next(iter(t.values()))})
    for flags, prompt, shown_from in (([], "so it", 0), (["--chat"], "Qso itA", 7)):
        flags += ["--ignore-tensors", "v_head.*"]
        with pytest.raises(SystemExit) as stopped:
            main(["generate", str(source), "--prompt", "so it", "--max-new-tokens", "9", *flags])
        ids = js.generate(model, **tokenizer([prompt], return_tensors="np"), max_new_tokens=9)
        expected = tokenizer.decode(ids[0, shown_from:], skip_special_tokens=True)
        assert len(expected) > len(prompt) - shown_from
        assert (stopped.value.code, capsys.readouterr().out) == (0, expected + "\n")


@pytest.mark.wide
def test_generate_prints_the_best_beam(tmp_path, capsys):
    source, _ = language_model_folder(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    prompt = tokenizer(["Qso itA"], return_tensors="np")
    ids = js.generate(js.from_pretrained(source), **prompt, max_new_tokens=9, num_beams=2)
    options = ["--prompt", "so it", "--chat", "--max-new-tokens", "9", "--num-beams", "2"]
    with pytest.raises(SystemExit, match="0"):
        main(["generate", str(source), *options])
    expected = tokenizer.decode(ids[0, 7:], skip_special_tokens=True)
    assert expected and capsys.readouterr().out == expected + "\n"


@pytest.mark.parametrize("command", ["convert", "export"])
def test_a_value_head_is_left_out_on_request(command, tmp_path, capsys):
    js.save_pretrained(model := tiny(), source := tmp_path / "policy")
    rewrite(source, lambda t: t | {"v_head.bias": t["transformer.ln_f.bias"]})
    arguments = [command, str(source), str(tmp_path / "out")]
    with pytest.raises(SystemExit, match="1"):
        main(arguments)
    assert "--ignore-tensors 'v_head.*'" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="0"):
        main([*arguments, "--ignore-tensors", "v_head.*"])
    assert_close(js.state_dict(js.from_pretrained(tmp_path / "out")), js.state_dict(model), 0)


def test_help_needs_no_jax():
    result = run_python("-X", "importtime", "-m", "jaxshard", "--help")
    assert "convert" in result.stdout and "export" in result.stdout
    assert not re.search(r"\| +jax$", result.stderr, re.M)


OTHER_FAMILIES = [
    ("SamModel", {}, "vision layer 3"),
    ("SiglipModel", {}, "text model layer 1"),
    ("Blip2ForConditionalGeneration", {"image_token_index": None}, "qformer layer 3"),
    ("Blip2ForImageTextRetrieval", {}, "vision model layer 1"),
    (INSTRUCTED, {"text": ("T5ForConditionalGeneration", {"num_layers": 1})}, "qformer layer 1"),
    ("T5ForConditionalGeneration", {}, "decoder layer 1"),
]


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("architecture", "config", "place"),
    [
        ("LlamaForCausalLM", {}, "layer 1"),
        *(pytest.param(*case, marks=pytest.mark.wide) for case in OTHER_FAMILIES),
    ],
)
def test_verify_names_the_first_layer_that_differs(architecture, config, place, tmp_path, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        return stopped.value.code, "".join(capsys.readouterr())

    source = oracle.checkpoint(architecture, **config)[1]
    code, shown = run("verify", source)
    assert (code, "differs" in shown) == (0, False), shown
    tower, *_, number = place.replace("layer", "model layer").split()
    weights = (n for n in load_file(f"{source}/model.safetensors") if n.startswith(tower))
    name = next(n for n in sorted(weights) if re.search(rf"^\D*\.{number}\..*weight", n))
    rewrite(shutil.copytree(source, tmp_path / "bent"), lambda t: t | {name: -t[name]})
    run("convert", tmp_path / "bent", tmp_path / "converted")
    code, shown = run("verify", tmp_path / "converted", "--reference", source)
    assert (code, shown.splitlines()[-1].endswith(f" is {place}.")) == (1, True), shown
