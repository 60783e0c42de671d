"""Calls in a child process."""

import os
import time
from functools import partial

import pytest

from jaxshard.core.worker import run_isolated
from tests.support import ROOT, run_python

FATAL = "import os; os.write(2, b'F0102 check failed\\n  @ 0x7f stack\\n'); os.abort()"


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (partial(exec, FATAL), ChildProcessError, "status -6: F0102 check failed$"),
        (partial(os._exit, 3), ChildProcessError, "ended with status 3"),
        (partial(os._exit, 0), ChildProcessError, "ended with status 0"),
        (partial(divmod, 1, 0), ChildProcessError, "^ZeroDivisionError: "),
        (partial(int, "x"), ValueError, "^invalid literal"),
    ],
)
def test_the_caller_learns_why_a_call_failed(call, kind, message):
    with pytest.raises(kind, match=message):
        run_isolated(call)


def test_a_hang_ends_at_the_time_limit():
    with pytest.raises(ChildProcessError, match="did not finish in 0.3 s"):
        run_isolated(partial(time.sleep, 600), timeout=0.3)


def test_a_script_needs_no_main_guard_and_keeps_its_environment(tmp_path):
    (tmp_path / "script.py").write_text(
        "import functools, os\n"
        "from jaxshard.core.worker import run_isolated\n"
        "read = functools.partial(os.getenv, 'JAX_PLATFORMS')\n"
        "run_isolated(functools.partial(print, 'noise'))\n"
        "print(run_isolated(read, JAX_PLATFORMS='tpu'), read())\n"
    )
    shown = run_python(tmp_path / "script.py", JAX_PLATFORMS="cpu", PYTHONPATH=str(ROOT)).stdout
    assert shown == "tpu cpu\n"
