"""The tests for one GPU, which `make test-gpu` runs there. `make test` runs them on the CPU."""

import warnings

import pytest


@pytest.fixture(autouse=True)
def _no_fallback():
    """`auto` would hide a kernel that fails, and the answers would still be right."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*failed its self-test")
        yield
