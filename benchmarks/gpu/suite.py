"""Running tests/gpu into a record. This module is also the pytest plugin that writes it."""

import contextlib
import faulthandler
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pytest

from benchmarks.gpu.record import FAILED, OK, SKIPPED, Record

ROOT = Path(__file__).parents[2]
_SETTINGS = "JAXSHARD_GPU_RECORD"  # how the plugin learns of them, in each of pytest's processes
_MOST_PROCESSES = 8  # they share the card
_CUDA_ERRORS: set[str] = set()  # the tests that failed with one


class _Settings(NamedTuple):
    folder: str
    section: str
    limit: float
    match: str
    done: list[str]


def run(
    record: Record, section: str, paths: list[str], on_gpu: bool, limit: float, deadline: float
) -> bool:
    """Runs the tests that have no result yet, each for `limit` seconds. False if time ran out."""
    # Fixed now, since a process that replaces a crashed one must collect the same tests.
    done = [key[1] for key in record.rows() if key[0] == section and not record.is_open(*key)]
    settings = _Settings(str(record.folder.absolute()), section, limit, record.match, done)
    env = os.environ | {_SETTINGS: json.dumps(settings), "JAXSHARD_TEST_GPU": "1" * on_gpu}
    env.pop("PYTEST_XDIST_WORKER", None)  # set if a test calls this
    command = [sys.executable, "-m", "pytest", *paths, "-p", __name__, "-p", "no:cacheprovider"]
    command += ["-n", str(min(_MOST_PROCESSES, os.cpu_count() or 1)), "--maxschedchunk=1"]
    command += ["--max-worker-restart=1000", "--continue-on-collection-errors", "--tb=short"]
    with (record.folder / "tests.log").open("a") as log:
        process = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True
        )
    try:
        status = process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        return False
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    codes = pytest.ExitCode
    if status not in (codes.OK, codes.TESTS_FAILED, codes.NO_TESTS_COLLECTED):
        record.add(section, "all", "pytest", FAILED, f"status {status}; see tests.log")
    elif not record.match:  # so that the next call need not start pytest to learn it
        record.add(section, "all", "pytest", OK, "every test has a result")
    return True


def _settings() -> _Settings:
    return _Settings(*json.loads(os.environ[_SETTINGS]))


def _record() -> Record:
    return Record(Path(_settings().folder))


def _add(node: str, status: str, text: str, **facts: bool) -> None:
    line = " ".join(text.split())[-500:]
    _record().add(_settings().section, _case(node), "pytest", status, line, **facts)


def _in_worker() -> bool:
    """A worker's reports also reach the first process, which hears of crashes too."""
    return bool(os.environ.get("PYTEST_XDIST_WORKER"))


def _case(node: str) -> str:
    return node.rpartition("tests/gpu/")[2]


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    *_, match, done = _settings()
    cases = {item: _case(item.nodeid) for item in items}
    items[:] = [item for item, case in cases.items() if case not in done and re.search(match, case)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol() -> Iterator[None]:
    """Ends the process, since nothing else interrupts a kernel that hangs."""
    faulthandler.dump_traceback_later(_settings().limit, exit=True, file=sys.__stderr__ or 2)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


def pytest_runtest_setup(item: pytest.Item) -> None:
    if cause := _record().given_up(item.name):
        pytest.fail(cause, pytrace=False)


def pytest_runtest_teardown(item: pytest.Item) -> None:
    if item.nodeid in _CUDA_ERRORS:  # which every later test in this process would get too
        os._exit(1)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    is_explained = report.nodeid in _CUDA_ERRORS
    if report.failed and re.search("CUDA.error", report.longreprtext, re.IGNORECASE):
        _CUDA_ERRORS.add(report.nodeid)
    if _in_worker() or is_explained:
        return
    if report.failed and (crash := getattr(report.longrepr, "reprcrash", None)):
        _add(report.nodeid, FAILED, crash.message[:500])
    elif report.failed:
        ended = f"its process crashed, or passed {_settings().limit} s; see tests.log"
        _add(report.nodeid, FAILED, ended, hung=True)
    elif report.skipped:
        _add(report.nodeid, SKIPPED, report.longrepr[2])  # type: ignore[index]
    elif report.when == "call":
        _add(report.nodeid, OK, "")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed and not _in_worker():
        _add(report.nodeid, FAILED, report.longreprtext)
    elif report.passed and report.nodeid.endswith(".py"):  # a retry has mended the file
        row = _record().rows().get((_settings().section, _case(report.nodeid), "pytest"))
        if row and row["status"] == FAILED:
            _add(report.nodeid, OK, "")


def pytest_internalerror(excrepr: object) -> None:
    _add("pytest itself", FAILED, str(excrepr))
