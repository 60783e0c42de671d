"""Runs tests/gpu and records each result. This module is also the pytest plugin that does so.

Several pytest processes each take the next test that no other has claimed, and one that dies is
replaced.
"""

import contextlib
import faulthandler
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from benchmarks.gpu.record import FAILED, OK, SKIPPED, Record

ROOT = Path(__file__).parents[2]
_SETTINGS = "JAXSHARD_GPU_RECORD"  # the environment variable that passes `_Settings` to the plugin
_MAX_PROCESSES = 8  # they share the GPU
_POISONED = 99  # the exit status after a CUDA error, which every later test would get too
_ENDED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class _Settings(NamedTuple):
    folder: str
    match: str
    retry: bool
    section: str
    limit: float
    claims: str  # a folder with a file for each test that was begun, and for each process

    @property
    def record(self) -> Record:
        return Record(Path(self.folder), self.match, self.retry)

    def add(self, case: str, status: str, text: str, **facts: bool) -> None:
        self.record.add(self.section, case, "pytest", status, " ".join(text.split()), **facts)

    def running(self, process: int) -> Path:
        """Returns the file that holds the name of the process's test, while it runs one."""
        return Path(self.claims, f"process-{process}")


def run(
    record: Record, section: str, paths: list[str], on_gpu: bool, limit: float, deadline: float
) -> bool:
    """Runs the tests that have no result yet, each for `limit` seconds. False if time ran out."""
    with contextlib.ExitStack() as stack:
        claims = stack.enter_context(tempfile.TemporaryDirectory())
        folder = str(record.folder.absolute())
        settings = _Settings(folder, record.match, record.retry, section, limit, claims)
        env = os.environ | {_SETTINGS: json.dumps(settings), "JAXSHARD_TEST_GPU": "1" * on_gpu}
        command = [sys.executable, "-m", "pytest", *paths, "-p", __name__, "-p", "no:cacheprovider"]
        command += ["--continue-on-collection-errors", "--tb=short", "-q"]
        command += ["-o", "faulthandler_timeout=0"]  # there is one timer, and it is ours
        log = stack.enter_context((record.folder / "tests.log").open("a"))

        def start() -> subprocess.Popen:
            process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log)
            stack.enter_context(process)  # which waits for it, after the kill
            stack.callback(process.kill)
            return process

        alive, broken = [start() for _ in range(min(_MAX_PROCESSES, os.cpu_count() or 1))], []
        while alive:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
            for process in [p for p in alive if p.poll() is not None]:
                alive.remove(process)
                if (running := settings.running(process.pid)).exists():
                    cause = f"its process crashed, or passed {limit} s; see tests.log"
                    settings.add(running.read_text(), FAILED, cause, hung=True)
                    running.unlink()
                    alive.append(start())
                elif process.returncode == _POISONED:
                    alive.append(start())
                elif process.returncode not in _ENDED:
                    broken.append(process.returncode)
    if broken:
        settings.add("all", FAILED, f"pytest ended with status {broken[0]}; see tests.log")
    elif not record.match:  # so that the next call need not start pytest to learn it
        settings.add("all", OK, "every test has a result")
    return True


def _settings() -> _Settings:
    return _Settings(*json.loads(os.environ[_SETTINGS]))


def _case(node: str) -> str:
    return node.rpartition("tests/gpu/")[2]


def _claim(case: str) -> bool:
    try:
        Path(_settings().claims, hashlib.sha256(case.encode()).hexdigest()).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def pytest_runtestloop(session: pytest.Session) -> bool:
    settings = _settings()
    running = settings.running(os.getpid())
    for item in session.items:
        case = _case(item.nodeid)
        if not (settings.record.wants(settings.section, case, "pytest") and _claim(case)):
            continue
        if cause := settings.record.given_up(item.name):
            settings.add(case, FAILED, cause)
            continue
        running.write_text(case)
        # It ends the process, since nothing else interrupts a kernel that hangs.
        faulthandler.dump_traceback_later(settings.limit, exit=True, file=sys.__stderr__ or 2)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        faulthandler.cancel_dump_traceback_later()
        running.unlink()
    return True


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    settings, case = _settings(), _case(report.nodeid)
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        settings.add(case, FAILED, (crash.message if crash else report.longreprtext)[:500])
        print(case, report.longreprtext, sep="\n", flush=True)  # pytest's summary may never come
        if re.search("CUDA.error", report.longreprtext, re.IGNORECASE):
            settings.running(os.getpid()).unlink()
            os._exit(_POISONED)
    elif report.skipped:
        settings.add(case, SKIPPED, report.longrepr[2])  # type: ignore[index]
    elif report.when == "call":
        settings.add(case, OK, "")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    """A file that does not import is a failure, until a later call finds it mended."""
    settings, case = _settings(), _case(report.nodeid)
    before = settings.record.rows().get((settings.section, case, "pytest"), {}).get("status", OK)
    if report.failed != (before == FAILED) and _claim(case):
        settings.add(case, FAILED if report.failed else OK, report.longreprtext[-500:])
