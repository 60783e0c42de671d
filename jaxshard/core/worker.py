"""Calling a function in a new Python process, which has its own JAX and may crash or hang.

This uses `subprocess.run` and not `multiprocessing`, whose "spawn" runs the caller's script again
unless it has a `__main__` guard, and whose "fork" would copy the caller's running JAX.
"""

import gc
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def run_isolated(call: Callable[[], T], *, timeout: float | None = None, **environment: str) -> T:
    """Returns `call()`, computed in a new process with these environment variables added.

    `call` and its result must pickle. A ValueError comes back as one. Any other error, a crash or
    a run of more than `timeout` seconds raises a ChildProcessError that says what happened.
    """
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with tempfile.TemporaryDirectory() as folder:
        reply = Path(folder, "reply")  # not stdout, which a compiler may print to
        try:
            child = subprocess.run(
                [sys.executable, "-P", "-c", f"import {__name__} as w; w._serve()", reply],
                input=pickle.dumps(call),
                capture_output=True,
                env=os.environ | environment,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            raise ChildProcessError(f"It did not finish in {timeout:g} s.") from None
        if child.returncode or not reply.exists():
            raise ChildProcessError(_why_it_ended(child))
        result, error = pickle.loads(reply.read_bytes())
    if error is not None:
        raise error
    return result


def _serve() -> None:
    """The child's side. Errors become built-in ones, so that reading them imports no JAX."""
    gc.set_threshold(200_000, 50, 100)  # tracing makes millions of objects, and few are garbage
    try:
        reply = pickle.dumps((pickle.load(sys.stdin.buffer)(), None))
    except ValueError as error:
        reply = pickle.dumps((None, ValueError(_one_line(str(error)))))
    except Exception as error:
        message = _one_line(f"{type(error).__name__}: {error}")
        reply = pickle.dumps((None, ChildProcessError(message)))
    Path(sys.argv[1]).write_bytes(reply)
    os._exit(0)  # shutting JAX down is slow, and may hang after a kernel has failed


def _why_it_ended(child: subprocess.CompletedProcess[bytes]) -> str:
    if child.returncode == -9:
        return "The process was killed, probably for this machine's memory."
    lines = child.stderr.decode(errors="replace").strip().splitlines() or ["no message"]
    # XLA and LLVM print a stack trace after the line that gives the reason.
    fatal = [line for line in lines if re.match(r"F\d{4} |.*: F |LLVM ERROR", line)]
    return f"The process ended with status {child.returncode}: {_one_line((fatal or lines)[-1])}"


def _one_line(text: str) -> str:
    return " ".join(text.split())[:500]
