"""One call's share of the work: each case has a time limit, and the call has a deadline."""

import datetime
import functools
import importlib.metadata
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.contest import OUT_OF_TIME, Contender, Result, contest, quick_processes
from benchmarks.gpu import suite
from benchmarks.gpu.record import FAILED, OK, SKIPPED, Record, line_of

# In seconds. Each case's limits add up to less than a call has, so every call gets something done.
_KERNEL, _MODEL, _TURN = 90, 240, 30
_PRELOADED = ("benchmarks.gpu.kernels", "benchmarks.gpu.ours", "transformers.modeling_utils")
_PACKAGES = (
    "jax",
    "flax",
    "torch",
    "transformers",
    "peft",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
)


class OutOfTimeError(Exception):
    """The call is over. What it cut short has no result, so the next call begins with that."""


class Run:
    def __init__(self, record: Record, smoke: bool, deadline: float) -> None:
        self.record, self.smoke, self.deadline = record, smoke, deadline
        self.processes = quick_processes(_PRELOADED)
        self.peak: float | None = None
        self._shown = record.rows()

    def describe(self, probe: Contender) -> None:
        """Records the card and the versions, since each call may be on another machine."""
        (found,) = self.race({"jax": probe}, 0, _KERNEL).values()
        platform, kind, self.peak = found.output or (found.problem, None, None)
        if platform != ("cpu" if self.smoke else "gpu"):
            sys.exit(f"JAX found no GPU ({platform}). Run `jaxshard doctor`, or pass --smoke.")
        machines = [row for row in self.record.rows().values() if row["section"] == "machine"]
        if any(row["smoke"] != self.smoke for row in machines):
            sys.exit(f"{self.record.folder} would mix a smoke run with a real one. Name another.")
        installed = importlib.metadata.distributions()
        versions = {each.name: each.version for each in installed if each.name in _PACKAGES}
        text = ", ".join([str(kind), *map(" ".join, sorted(versions.items()))])
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        facts = {"device": kind, "versions": versions, "smoke": self.smoke}
        self.record.add("machine", now, "", OK, text, **facts)
        self.show()

    def race(
        self, contenders: dict[str, Contender], rounds: int, limit: float
    ) -> dict[str, Result]:
        limits: Any = {"limit": _TURN, "first_limit": limit, "deadline": self.deadline}
        results = contest(
            contenders, self.processes, rounds=rounds, warm_up_together=True, **limits
        )
        if time.monotonic() >= self.deadline and OUT_OF_TIME in (r.error for r in results.values()):
            raise OutOfTimeError
        return results

    def tests(self, section: str, *, whole_model: bool = False) -> None:
        done = self.record.rows().get((section, "all", "pytest"), {}).get("status") == OK
        if not done or self.record.retry:
            paths, limit = [f"tests/gpu/{section}"], _MODEL if whole_model else _KERNEL
            ended = suite.run(self.record, section, paths, not self.smoke, limit, self.deadline)
            self.show()
            if not ended:
                raise OutOfTimeError

    def time(
        self,
        section: str,
        case: str,
        builders: dict[str, Callable[..., Any]],
        flops: float | None,
        tokens: int = 0,
        *,
        whole_model: bool = False,
    ) -> None:
        """Kernels take turns on the card. A whole model fills it, and so runs alone."""
        repeats, rounds = (1, 1) if self.smoke else (4, 3) if whole_model else (20, 5)
        names = [name for name in builders if self.record.wants(section, case, name)]
        for name in names[:]:
            if cause := self.record.given_up(name):
                self._add(section, case, name, Result(error=cause), {})
                names.remove(name)
        groups: Sequence[list[str]] = [[name] for name in names] if whole_model else [names]
        for group in groups:
            contenders: Any = {n: functools.partial(builders[n], repeats=repeats) for n in group}
            limit = _MODEL if whole_model else _KERNEL
            for name, result in self.race(contenders, rounds, limit).items():
                figures = {} if result.problem else self._speed(result, repeats, flops, tokens)
                self._add(section, case, name, result, figures)

    def measure(self, section: str, case: str, name: str, contender: Contender) -> None:
        """For work that returns its own figures."""
        if self.record.wants(section, case, name):
            (result,) = self.race({name: contender}, 0, _MODEL).values()
            self._add(section, case, name, result, {})

    def show(self) -> None:
        """Prints the results that have come since it last did."""
        rows = self.record.rows()
        for key, row in rows.items():
            if self._shown.get(key) != row:
                print(line_of(row), flush=True)
        self._shown = rows

    def _speed(
        self, result: Result, repeats: int, flops: float | None, tokens: int
    ) -> dict[str, Any]:
        seconds = result.seconds / repeats
        return {
            "seconds": seconds,
            "times": [each / repeats for each in result.times],
            "first_seconds": result.first_seconds,
            "tflops": flops and flops / seconds / 1e12,
            "utilisation": flops and self.peak and flops / seconds / self.peak,
            "tokens_per_second": tokens / seconds or None,
        }

    def _add(
        self, section: str, case: str, name: str, result: Result, figures: dict[str, Any]
    ) -> None:
        status = FAILED if result.error else SKIPPED if result.unavailable else OK
        figures |= (result.output or {}) if status == OK else {"hung": result.error == OUT_OF_TIME}
        self.record.add(section, case, name, status, result.problem or _text(figures), **figures)
        self.show()


def _text(figures: dict[str, Any]) -> str:
    forms = {
        "seconds": (1e3, "{:.3f} ms"),
        "tflops": (1, "{:.0f} TFLOP/s"),
        "utilisation": (1, "{:.0%} of the peak"),
        "tokens_per_second": (1, "{:,.0f} tokens/s"),
        "ceiling": (1, "a ceiling of {:.1%}"),
        "device_bytes": (1e-9, "{:.1f} GB"),
    }
    given = [name for name in forms if figures.get(name)]
    return ", ".join(forms[name][1].format(forms[name][0] * figures[name]) for name in given)
