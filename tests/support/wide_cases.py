"""Marks parametrised cases as wide, which `make test` leaves to `make test-wide`."""

import pytest


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


def wide_but(usual, cases):
    """Makes all `cases` wide but those in `usual`."""
    cases = list(cases)
    assert set(usual) <= set(cases)
    return [c if c in usual else wide(*(c if isinstance(c, tuple) else [c])) for c in cases]
