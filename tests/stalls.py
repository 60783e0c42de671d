"""Gives a test that stalled one more run, and says so.

Under `faulthandler_exit_on_timeout`, pytest prints the stacks of a test that outlasts
`faulthandler_timeout` and ends its worker. A second stall fails, as does any other crash.
"""

import time

import pytest


class Stalls:
    def __init__(self, limit):
        self.limit, self.started, self.stalled = limit, {}, []

    def pytest_runtest_logstart(self, nodeid):
        self.started[nodeid] = time.monotonic()

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem, report, sched):
        lasted = time.monotonic() - self.started.get(crashitem, time.monotonic())
        if lasted > 0.9 * self.limit and crashitem not in self.stalled:
            self.stalled.append(crashitem)
            report.outcome = "stalled"
            sched.mark_test_pending(crashitem)

    def pytest_report_teststatus(self, report):
        return ("stalled", "!", "STALLED") if report.outcome == "stalled" else None

    def pytest_terminal_summary(self, terminalreporter):
        for name in self.stalled:
            terminalreporter.line(
                f"STALLED for {self.limit:g} s and run again: {name}. Its stacks are above.",
                red=True,
            )


def pytest_configure(config):
    if limit := float(config.getini("faulthandler_timeout")):
        config.pluginmanager.register(Stalls(limit))
