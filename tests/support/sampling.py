"""A pytest plugin that runs a seeded sample of the selected tests, for a limited time.

`--sample-seed` fixes the order. A test's place depends only on the seed and its own name, so a
slower machine runs a shorter start of the same list.
"""

import hashlib
import time

import pytest


def pytest_addoption(parser):
    parser.addoption("--sample-seed", help="run the tests in the order that this text decides")
    parser.addoption(
        "--sample-seconds",
        type=float,
        default=float("inf"),
        help="with --sample-seed, start no test once this many seconds have passed",
    )


def pytest_configure(config):
    if (seed := config.getoption("sample_seed")) is not None:
        if config.getoption("numprocesses", None):
            raise pytest.UsageError("--sample-seed runs in one process. Leave out -n.")
        config.pluginmanager.register(Sample(seed, config.getoption("sample_seconds")))


class Sample:
    def __init__(self, seed, seconds):
        self.seed, self.seconds, self.deadline = seed, seconds, None

    def pytest_collection_modifyitems(self, items):
        items.sort(key=lambda item: hashlib.sha256(f"{self.seed} {item.nodeid}".encode()).digest())

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item):
        """Reports a test as deselected, in place of running it, once the time is up."""
        if self.deadline is None:
            self.deadline = time.monotonic() + self.seconds
        elif time.monotonic() > self.deadline:
            item.config.hook.pytest_deselected(items=[item])
            return True
        return None

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(f"This was a sample, with the seed {self.seed}.")
