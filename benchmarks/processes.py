"""Running a measurement in a process of its own, so that its peak memory is its own."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

# A child starts with its parent's peak, so a small process in between starts the real one.
_STARTER = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(f"\\n{usage.ru_maxrss * (1 if sys.platform == 'darwin' else 1024)}")
sys.exit(status != 0)
"""


class Run(NamedTuple):
    output: str
    seconds: float
    peak_bytes: int


def measured(arguments: Sequence[Any], **environment: str) -> Run:
    """Runs Python on the CPU with these arguments."""
    command = [sys.executable, "-c", _STARTER, sys.executable, *map(str, arguments)]
    env = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    started = time.perf_counter()
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{' '.join(command[4:])} failed:\n{result.stderr[-3000:]}")
    output, _, peak = result.stdout.rstrip().rpartition("\n")
    return Run(output.strip(), time.perf_counter() - started, int(peak))
