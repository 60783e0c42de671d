"""A process for compiling and running, so that the caller's JAX is untouched and outlives it."""

import contextlib
import os
import pickle
import re
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any, Self, TypeVar

T = TypeVar("T")

# What the compiler prints must not mix with the answers, so they get a copy of stdout.
_START = """
import gc, os
answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
gc.set_threshold(200_000, 50, 100)  # tracing makes millions of objects, and few of them garbage
from jaxshard.core.worker import serve
serve(answers)
"""


class WorkerError(ChildProcessError):
    """The call failed through no fault in its arguments, or ended the process."""


class Worker:
    """Calls functions in a process of its own, which it starts again after a crash.

    Args:
        seconds: The time limit of one call.
        **environment: Variables to set for it.
    """

    def __init__(self, seconds: float | None = None, **environment: str) -> None:
        self._seconds, self._environment = seconds, environment
        self._process: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._stop()

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        request = pickle.dumps((function, arguments))
        if self._process is None:
            self._start()
        try:
            self._process.stdin.write(request)
            self._process.stdin.flush()
            if (
                self._seconds
                and not select.select([self._process.stdout], [], [], self._seconds)[0]
            ):
                self._stop()
                raise WorkerError(f"It did not finish in {self._seconds:g} s.")
            result, error = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            error = WorkerError(self._cause_of_death())
            self._stop()
        if error is not None:
            raise error
        return result

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | self._environment | {"PYTHONPATH": paths},
        )

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        if status == -9:
            return "The process was killed, probably for this machine's memory."
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        fatal = [line for line in lines if re.match(r"F\d{4} |.*: F |LLVM ERROR", line)]
        last_words = (fatal or lines or ["no message"])[-1]
        return f"The process ended with status {status}: {_one_line(last_words)}"

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            for stream in (process.stdin, process.stdout, self._log):
                with contextlib.suppress(BrokenPipeError):
                    stream.close()


def serve(answers: Any) -> None:
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        answer: tuple[Any, Exception | None]
        try:
            answer = function(*arguments), None
        except ValueError as error:
            answer = None, ValueError(_one_line(str(error)))
        except Exception as error:
            answer = None, WorkerError(_one_line(f"{type(error).__name__}: {error}"))
        pickle.dump(answer, answers)
        answers.flush()


def _one_line(text: str) -> str:
    return " ".join(text.split())[:500]
