"""Which tests the Makefile's targets select, and how CI samples them."""

import itertools
import re
import subprocess

import pytest

from tests.support import ROOT, sampling

MARKS = ("package", "oracle", "slow", "each_jax", "wide")


def selections(*targets):
    """The environment and the expression of marks in each call of pytest."""
    command = ["make", "--dry-run", *targets]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return set(re.findall(r'^(\S+)/bin/python -m pytest .*-m "(.*)"', shown, re.M))


def test_whatever_marks_a_test_has_some_target_runs_it():
    usual, wide = selections("test", "test-latest", "test-package"), selections("test-wide")
    quick = {(name, marks.replace("wide", "wide and not minutes")) for name, marks in wide}
    assert selections("sample-oldest", "sample-latest", "sample-package") == quick
    for values in itertools.product((False, True), repeat=len(MARKS)):
        marks = dict(zip(MARKS, values, strict=True)) | {"h100": False}
        chosen, other = (wide, usual) if marks["wide"] else (usual, wide)
        environments = {name for name, expression in chosen if eval(expression, {}, marks)}
        assert environments, marks
        assert not any(eval(expression, {}, marks) for _, expression in other), marks
        if marks["oracle"] and not marks["package"]:
            assert environments == {".venv"}


def test_a_sample_goes_by_its_seed_and_stops_in_time(tmp_path, capsys):
    (tmp_path / "test_numbers.py").write_text(
        "import pytest\n@pytest.mark.parametrize('n', range(20))\ndef test(n): pass"
    )

    def run(*options):
        alone = ["--rootdir", str(tmp_path), "--import-mode=importlib", "-v", str(tmp_path)]
        alone += ["-p", "no:unraisableexception"]  # which would search this whole process's heap
        assert pytest.main([*alone, *options], plugins=[sampling]) == 0
        return re.findall(r"test\[(\d+)\] PASSED", capsys.readouterr().out)

    order = run("--sample-seed=a")
    assert sorted(order) == sorted(run()) and len(order) == 20
    assert run("--sample-seed=a") == order != run("--sample-seed=b")
    assert run("--sample-seed=a", "--sample-seconds=0") == order[:1]
