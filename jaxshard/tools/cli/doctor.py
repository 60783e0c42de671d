"""Printing `jaxshard doctor`'s findings as they come."""

import platform
from collections.abc import Iterable

from jaxshard.core.text import printable
from jaxshard.core.worker import WorkerError
from jaxshard.tools.doctor import examiner, installation

_Candidates = dict[str, dict[str, tuple[bool, str | None]]]  # as `probes.candidates` gives them


def print_checkup(seconds: float) -> int:
    """Returns the number of problems."""
    installed, driver = installation.versions(), installation.driver()
    versions = {"Python": platform.python_version()} | installed
    versions |= {"NVIDIA driver": driver.version} if driver else {}
    _section("Versions", (f"{name} {version}" for name, version in versions.items()))
    try:
        (backend, devices), candidates = examiner.ask(seconds, "devices", "candidates")
    except (WorkerError, ValueError) as error:
        mistakes = [f"JAX and Flax do not start: {error}"]
        mistakes += installation.mistakes(installed, driver, None)
        _section("Set-up", mistakes)
        return len(mistakes)
    _section("Devices", devices)
    mistakes = installation.mistakes(installed, driver, backend)
    _section("Set-up", mistakes or ["no mistakes seen"])
    failed = _print_checks(candidates, seconds)
    _section("What attention='auto' and the experts take", _choices(candidates, failed, backend))
    return len(mistakes) + len(failed)


def _print_checks(candidates: _Candidates, seconds: float) -> set[tuple[str, str]]:
    _section("Back ends beside the reference, forward and backward", ())
    failed = set()
    labels_of: dict[str, list[str]] = {}
    for label, back_ends in candidates.items():
        for name, (can_run, _) in back_ends.items():
            labels_of.setdefault(name, []).extend([label] * can_run)
    for name, labels in labels_of.items():
        for label, outcome in examiner.check(name, labels, seconds):
            _line(f"{name:<11}{label:<24}{'ok' if outcome.passed else 'FAILED'}: {outcome.detail}")
            if not outcome.passed:
                failed.add((name, label))
    return failed


def _choices(candidates: _Candidates, failed: set[tuple[str, str]], backend: str) -> Iterable[str]:
    if backend != "gpu":
        yield (
            "blockwise and the loop, as the kernels need an NVIDIA GPU and JAX runs on a "
            f"{backend.upper()}"
        )
        return
    for label, back_ends in candidates.items():
        passed_over: list[str] = []
        for name, (_, objection) in back_ends.items():
            reason = objection or ("it failed its check" if (name, label) in failed else None)
            if reason is None or name == list(back_ends)[-1]:
                yield f"{label}: {name}"
                yield from passed_over
                break
            passed_over.append(f"  not {name}: {reason}")


def _section(title: str, lines: Iterable[str]) -> None:
    print(title, flush=True)
    for line in lines:
        _line(line)


def _line(text: str) -> None:
    print(printable(f"  {text}"), flush=True)
