"""Runs the doctor's checks and prints each finding as it comes.

Every probe gets a new process, so a crash, a hang or a broken CUDA context costs one result.
"""

import functools
import pkgutil
import platform
from collections.abc import Iterable, Iterator
from typing import Any

from jaxshard.core.text import printable
from jaxshard.core.worker import run_isolated
from jaxshard.tools.doctor import installation

# By case and back end, in `auto`'s order: whether it can run, and any reason for `auto` to skip it.
_Candidates = dict[str, dict[str, tuple[bool, str | None]]]


def print_checkup(timeout: float) -> int:
    """Returns the number of problems found. `timeout` is in seconds, for each probe."""
    installed, driver = installation.versions(), installation.driver()
    versions = {"Python": platform.python_version()} | installed
    versions |= {"NVIDIA driver": driver.version} if driver else {}
    _print_section("Versions", (f"{name} {version}" for name, version in versions.items()))
    try:
        (backend, devices), candidates = probe(timeout, "devices"), probe(timeout, "candidates")
    except (ChildProcessError, ValueError) as error:
        mistakes = [f"JAX and Flax do not start: {error}"]
        mistakes += installation.mistakes(installed, driver, None)
        _print_section("Set-up", mistakes)
        return len(mistakes)
    _print_section("Devices", devices)
    mistakes = installation.mistakes(installed, driver, backend)
    _print_section("Set-up", mistakes or ["no mistakes seen"])
    failed = _check_back_ends(candidates, timeout)
    choices = _auto_choices(candidates, failed, backend)
    _print_section("What is chosen automatically", choices)
    return len(mistakes) + len(failed)


def probe(timeout: float, name: str, *arguments: str) -> Any:
    """Calls a function of `probes.py`. It goes by name, because importing that file imports JAX."""
    call = functools.partial(_call_probe, name, *arguments)
    # Other programs may be using the GPU.
    return run_isolated(call, timeout=timeout, XLA_PYTHON_CLIENT_PREALLOCATE="false")


def _call_probe(name: str, *arguments: str) -> Any:
    return pkgutil.resolve_name(f"jaxshard.tools.doctor.probes:{name}")(*arguments)


def _check_back_ends(candidates: _Candidates, timeout: float) -> set[tuple[str, str]]:
    """Compares each back end with the reference, and returns the (back end, case)s that fail."""
    print("Back ends beside the reference", flush=True)
    failed = set()
    for name in dict.fromkeys(name for back_ends in candidates.values() for name in back_ends):
        for case, back_ends in candidates.items():
            if name not in back_ends or not back_ends[name][0]:
                continue
            try:
                passed, error = probe(timeout, "check", name, case)
                detail = f"error {error:.1e}"
            except (ChildProcessError, ValueError) as failure:
                passed, detail = False, str(failure)
            _print_line(f"{name:<11}{case:<24}{'ok' if passed else 'FAILED'}: {detail}")
            if not passed:
                failed.add((name, case))
    return failed


def _auto_choices(
    candidates: _Candidates, failed: set[tuple[str, str]], backend: str
) -> Iterator[str]:
    """For each case, the back end that `auto` takes and why it skips the ones before."""
    if backend not in ("gpu", "tpu"):
        yield f"plain XLA, as the kernels need a GPU or TPU and JAX runs on a {backend.upper()}"
        return
    for case, back_ends in candidates.items():
        skipped: list[str] = []
        for name, (_, objection) in back_ends.items():
            reason = objection or ("it failed its self-test" if (name, case) in failed else None)
            if reason is None or name == list(back_ends)[-1]:
                yield from (f"{case}: {name}", *skipped)
                break
            skipped.append(f"  not {name}: {reason}")


def _print_section(title: str, lines: Iterable[str]) -> None:
    print(title, flush=True)
    for line in lines:
        _print_line(line)


def _print_line(text: str) -> None:
    print(printable(f"  {text}"), flush=True)
