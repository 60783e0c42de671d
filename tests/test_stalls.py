from tests.support import run_python

SUITE = """
import os, pathlib, time

def first_time(name):
    mark = pathlib.Path(__file__).with_name(name)
    return not mark.exists() and mark.touch() is None

def test_stalls_once():
    time.sleep(60 * first_time("stall"))

def test_always_stalls():
    time.sleep(60)

def test_crashes_once():
    if first_time("crash"):
        os._exit(1)
"""


def test_only_a_first_stall_is_run_again(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    options = "-p tests.stalls -p xdist -n 2 --dist worksteal -o faulthandler_timeout=2"
    options += " -o faulthandler_exit_on_timeout=true --disable-plugin-autoload"
    result = run_python("-m", "pytest", *options.split(), tmp_path, check=False)
    assert result.returncode == 1 and "2 failed, 1 passed, 2 stalled" in result.stdout
    assert "run again: test_it.py::test_stalls_once" in result.stdout
    assert "line 9 in test_stalls_once" in result.stderr
