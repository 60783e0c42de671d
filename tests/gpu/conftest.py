"""The tests for one GPU. `make test-gpu` runs all of them there, whatever their marks.

On a CPU they repeat what other folders test, so most are wide.
"""

import warnings

import pytest


@pytest.fixture(autouse=True)
def _no_fallback():
    """`auto` would hide a kernel that fails, and the answers would still be right."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*failed its self-test")
        yield
