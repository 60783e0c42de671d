"""Errors that are a user's to mend."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jaxshard.core.text import printable


class UnknownOptionError(TypeError):
    """A name that is neither an option nor a config field."""


class DamagedError(ValueError):
    """Stored data is not what was written, so trying again will not help."""


@contextlib.contextmanager
def printable_errors() -> Iterator[None]:
    """Escapes an error and its causes, which may quote a file or a server."""
    try:
        yield
    except Exception as error:
        waiting: list[Any] = [error]
        for each in waiting:
            each.args = tuple(printable(a) if isinstance(a, str) else a for a in each.args)
            waiting += [e for e in (each.__cause__, each.__context__) if e and e not in waiting]
        raise


def check_count(name: str, value: Any) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name}={value!r}: give a whole number from 1 up.")
