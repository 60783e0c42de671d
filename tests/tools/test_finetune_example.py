import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import jaxshard as js
from tests.support import DROPOUT, ROOT, run_python
from tests.support.files import reconfigure
from tests.support.text import language_model_folder


def losses_in(log):
    return {int(step): loss for step, loss in re.findall(r"step (\d+): loss (\S+),", log)}


@pytest.mark.slow
def test_it_learns_and_resumes_after_a_kill(tmp_path):
    source, text = language_model_folder(tmp_path, encoding="utf-16")
    reconfigure(source, **dict.fromkeys(DROPOUT, 0.05))
    command = ["examples/finetune.py", "--model", source, "--text", text, "--length", 24]
    command += ["--log-every", 1]
    command += ["--learning-rate", 0.01, "--steps", 24, "--out", tmp_path / "out"]

    def run(*more):
        return run_python(*command, *more, JAX_NUM_CPU_DEVICES=None).stdout

    whole = run()
    assert "'data': 2" in whole and "'tensor': 2" in whole
    fixed = [float(loss) for loss in re.findall(r"fixed batches: (\S+)", whole)]
    assert fixed[-1] < fixed[0] / 2
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (
        source / "tokenizer.json"
    ).read_bytes()
    assert type(js.from_pretrained(tmp_path / "out")) is js.GPT2LMHeadModel

    command += ["--checkpoints", tmp_path / "steps"]
    env = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    started = {"cwd": ROOT, "env": env, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *map(str, command)], **started) as process:
        next(line for line in process.stdout if "step 11:" in line)  # step 10 is being written
        process.kill()
    assert process.returncode == -signal.SIGKILL
    subprocess.run(["cp", "-r", tmp_path / "steps", tmp_path / "copy"], check=True)

    expected, resumed = losses_in(whole), losses_in(run())
    assert min(resumed) in (6, 11) and resumed == {step: expected[step] for step in resumed}
    assert js.Checkpoints(tmp_path / "steps").steps == [15, 20, 24]
    assert not list((tmp_path / "steps").glob("*tmp*"))
    moved = losses_in(run("--checkpoints", tmp_path / "copy", "--mesh", "fsdp=2"))
    assert moved.keys() == resumed.keys()
    assert np.float32([*moved.values()]) == pytest.approx(np.float32([*resumed.values()]), rel=1e-5)
