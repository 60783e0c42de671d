"""Running the probes in processes of their own, where a crash or a hang costs one result."""

import pkgutil
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxshard.core.worker import Worker, WorkerError


class Outcome(NamedTuple):
    passed: bool
    detail: str


def ask(seconds: float, *probes: str) -> list[Any]:
    """The answers of some of the functions in `probes.py`."""
    with _worker(seconds) as worker:
        return [worker(_probe, name) for name in probes]


def check(name: str, labels: Iterable[str], seconds: float) -> Iterator[tuple[str, Outcome]]:
    """One back end's results as they come."""
    with _worker(seconds) as worker:
        for label in labels:
            try:
                passed, error = worker(_probe, "check", name, label)
            except (WorkerError, ValueError) as failure:
                yield label, Outcome(False, str(failure))
            else:
                yield label, Outcome(passed, f"error {error:.1e}")


def _worker(seconds: float) -> Worker:
    return Worker(seconds, XLA_PYTHON_CLIENT_PREALLOCATE="false")  # others may be using the GPU


def _probe(name: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(f"jaxshard.tools.doctor.probes:{name}")(*arguments)
