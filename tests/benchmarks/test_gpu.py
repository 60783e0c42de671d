import functools
import json
import os
import time

import pytest

from benchmarks.contest import contest, fresh_processes
from tests.support import run_python


@pytest.mark.oracle
def test_the_smoke_run(tmp_path):
    run_python("-m", "benchmarks.gpu", "--smoke", "--out", tmp_path / "results.jsonl")
    _, *rows = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    found = {(row["section"], row["contender"]): row for row in rows}
    models = [row for row in rows if (row["section"], row["contender"]) == ("check", "auto")]
    assert len(models) == 2 and all(0 < row["relative_error"] < 0.05 for row in models)
    assert found["model", "auto"]["case"] == "smoke decoding"
    kernels = [row for row in rows if (row["section"], row["contender"]) == ("check", "triton")]
    assert len(kernels) == 2 and all(0 < row["relative_error"] < 0.01 for row in kernels)
    timed = {"backward": ("triton", "sdpa"), "experts": ("triton", "ragged_dot")}
    for section, peers in (timed | {"model": ("auto", "pytorch")}).items():
        assert all(found[section, name]["tflops"] > 0 for name in peers)
    assert "needs an NVIDIA GPU" in found["model", "hopper"]["unavailable"]


def test_a_crash_or_a_hang_costs_only_its_own_result():
    contenders = {
        "hangs": functools.partial(time.sleep, 600),
        "crashes": functools.partial(os._exit, 3),
        "works": functools.partial(functools.partial, abs, -2),
    }
    hangs, crashes, works = contest(contenders, fresh_processes(), rounds=2, limit=5).values()
    assert (hangs.error, crashes.error) == ("out of time", "its process ended with status 3")
    assert (works.error, works.output, len(works.times)) == (None, 2, 2)
