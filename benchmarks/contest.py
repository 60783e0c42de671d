"""Timing several programs beside each other, each in a process of its own, in alternating turns."""

import dataclasses
import importlib
import math
import multiprocessing
import re
import resource
import statistics
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

# A contender sets itself up, and returns the work to time. The work waits for its own result.
Contender = Callable[[], Callable[[], Any]]
OUT_OF_TIME = "out of time"


class UnavailableError(Exception):
    """The contender does not offer this work, or is not installed. That is no failure."""


@dataclasses.dataclass
class Result:
    output: Any = None  # of the last run
    first_seconds: float = 0.0  # with compilation
    times: list[float] = dataclasses.field(default_factory=list)
    peak_bytes: int = 0
    unavailable: str | None = None
    error: str | None = None

    @property
    def problem(self) -> str | None:
        return self.error or self.unavailable

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)


def named(module: str, function: str, *arguments: Any) -> Callable[[], Any]:
    """A contender from a module that only its own process imports."""
    return getattr(importlib.import_module(module), function)(*arguments)


def fresh_processes() -> Any:
    return multiprocessing.get_context("spawn")


def quick_processes(modules: Sequence[str]) -> Any:
    """Processes that start with these modules imported. None of them may touch a device."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(modules))
    return context


def contest(
    contenders: Mapping[str, Contender],
    processes: Any,
    *,
    rounds: int,
    limit: float,
    first_limit: float | None = None,
    warm_up_together: bool = False,
    deadline: float = math.inf,
) -> dict[str, Result]:
    """Runs each contender once to warm up, then `rounds` times in turn.

    A run may take `limit` seconds, or `first_limit` with its set-up, and must end by `deadline` on
    the monotonic clock.
    """
    entrants = {name: _Entrant(processes, c, deadline) for name, c in contenders.items()}
    try:
        for entrant in entrants.values():
            entrant.ask(first_limit or limit)
            if not warm_up_together:
                entrant.listen()
        for entrant in entrants.values() if warm_up_together else ():
            entrant.listen()
        for entrant in [*entrants.values()] * rounds:
            entrant.ask(limit)
            entrant.listen()
    finally:
        for entrant in entrants.values():
            entrant.stop()
    return {name: entrant.result for name, entrant in entrants.items()}


class _Entrant:
    def __init__(self, processes: Any, contender: Contender, deadline: float) -> None:
        self.result, self.deadline = Result(), deadline
        self.pipe, other_end = processes.Pipe()
        self.process = processes.Process(target=_serve, args=(contender, other_end))
        self.process.start()
        other_end.close()

    def ask(self, limit: float) -> None:
        self.due = min(time.monotonic() + limit, self.deadline)
        if not self.result.problem:
            try:
                self.pipe.send("run")
            except OSError:
                self.result.error = "its process ended"

    def listen(self) -> None:
        result = self.result
        if result.problem:
            return
        try:
            on_time = self.pipe.poll(max(0, self.due - time.monotonic()))
            news: Any = self.pipe.recv() if on_time else {"error": OUT_OF_TIME}
        except (EOFError, OSError):
            self.process.join()
            news = {"error": f"its process ended with status {self.process.exitcode}"}
        result.times += news.pop("times", [])
        vars(result).update(news)
        if result.problem:
            self.stop()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def _serve(contender: Contender, pipe: Any) -> None:
    work = None
    news: dict[str, Any]
    while pipe.recv():
        try:
            first, work = work is None, work or contender()
            started = time.perf_counter()
            output = work()
            seconds = time.perf_counter() - started
            news = {"output": output} | (
                {"first_seconds": seconds} if first else {"times": [seconds]}
            )
        except UnavailableError as reason:
            news = {"unavailable": str(reason)}
        except Exception as error:
            traceback.print_exc()
            news = {"error": " ".join(f"{type(error).__name__}: {error}".split())[:300]}
        pipe.send(news | {"peak_bytes": peak_bytes()})


def peak_bytes() -> int:
    """This process's largest resident set. On Linux, `getrusage` would count its parent's."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
