"""Two real processes, on loopback."""

import concurrent.futures
import json
import os
import re
import runpy
import socket
import sys

import jax
import pytest
from safetensors.numpy import load_file

import jaxshard as js
from tests.support import ROOT, assert_close, on_one_device, run_python, tiny
from tests.support.text import language_model_folder

PROMPT = [[5, 9, 14]]


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def in_two_processes(start):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(start, range(2)))
    assert not any(r.returncode for r in results), "".join(r.stderr for r in results)
    return results


@pytest.mark.slow
def test_loading_training_and_saving(tmp_path, port):
    model = tiny()
    js.save_pretrained(model, tmp_path / "source")
    in_two_processes(
        lambda rank: run_python(
            *("-m", "tests.sharding.two_processes", rank, f"127.0.0.1:{port}", tmp_path),
            check=False,
            JAX_NUM_CPU_DEVICES="2",
            JAX_COMPILATION_CACHE_DIR=None,
        )
    )
    (loss, grads), trained = on_one_device(), js.from_pretrained(tmp_path / "trained")
    for rank in range(2):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert report["loss"] == pytest.approx(loss, rel=1e-5)
        assert report["generated"] == js.generate(trained, PROMPT, max_new_tokens=3).tolist()
        assert report["read in loading"] < 0.55 * js.summary(model).parameters
    expected = {name: value - 0.1 * grads[name] for name, value in js.state_dict(model).items()}
    assert_close(load_file(tmp_path / "trained/model.safetensors"), expected)
    assert js.Checkpoints(tmp_path / "checkpoints").restore(model) == (2, None)
    assert_close(js.state_dict(model), js.state_dict(trained), 0)


@pytest.mark.slow
@pytest.mark.wide
def test_the_example_under_slurm(tmp_path, port):
    source, text = language_model_folder(tmp_path)
    options = (
        "--model",
        source,
        "--text",
        text,
        "--out",
        tmp_path / "out",
        "--length",
        24,
        "--lora",
    )

    def task(rank):
        return run_python(
            *(
                "examples/finetune.py",
                *options,
                "--learning-rate",
                0.01,
                "--mesh",
                "fsdp=2,tensor=2",
            ),
            check=False,
            SLURM_JOB_ID="1",
            SLURM_STEP_NODELIST="127.0.0.1",
            SLURM_NTASKS="2",
            SLURM_STEP_NUM_TASKS="2",
            SLURM_STEP_NUM_NODES="1",
            SLURM_PROCID=str(rank),
            SLURM_LOCALID=str(rank),
            JAX_COORDINATOR_PORT=str(port),
            JAX_COORDINATOR_BIND_ADDRESS=f"127.0.0.1:{port}",
            JAX_NUM_CPU_DEVICES=None,
            JAX_COMPILATION_CACHE_DIR=None,
        )

    first, second = in_two_processes(task)
    losses = [float(loss) for loss in re.findall(r"fixed batches: (\S+)", first.stdout)]
    assert losses[-1] < 0.75 * losses[0]
    assert "loss" not in second.stdout
    adapted = js.from_pretrained(source)
    js.load_lora(adapted, tmp_path / "out-lora")
    js.merge_lora(adapted)
    assert_close(js.state_dict(adapted), load_file(tmp_path / "out/model.safetensors"), 1e-6)


@pytest.fixture
def joining(monkeypatch):
    """Gives the arguments with which the example starts JAX's runtime, or None if it does not."""
    example, calls = runpy.run_path(str(ROOT / "examples/finetune.py")), []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *arguments: calls.append(arguments))

    def join(flags, environment):
        monkeypatch.setattr(sys, "argv", ["finetune.py", *flags.split()])
        monkeypatch.setattr(os, "environ", environment)
        example["join_other_processes"](example["parse_arguments"]())
        return calls[0] if calls else None

    return join


MPI = {"OMPI_COMM_WORLD_SIZE": "16", "OMPI_COMM_WORLD_RANK": "9", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
TPU = {"TPU_ML_PLATFORM": "JAX"}


@pytest.mark.parametrize(
    ("flags", "environment", "expected"),
    [
        ("", {}, None),
        ("", {"SLURM_NTASKS": "8"}, None),  # in an allocation, but not under srun
        ("", {"SLURM_STEP_NUM_TASKS": "8"}, (None, 8, None, None)),
        ("", MPI | {"SLURM_STEP_NUM_TASKS": "2"}, (None, 16, 9, 1)),
        ("--coordinator first:1234", MPI, ("first:1234", 16, 9, 1)),
        ("--coordinator first:1234 --processes 2 --process-id 0", {}, ("first:1234", 2, 0, None)),
        ("", TPU, (None, None, None, None)),
        ("", TPU | {"TPU_WORKER_HOSTNAMES": "first,second"}, (None, None, None, None)),
        ("", TPU | {"TPU_WORKER_HOSTNAMES": "localhost"}, None),
    ],
)
def test_the_example_finds_its_launcher(flags, environment, expected, joining):
    assert joining(flags, environment) == expected
