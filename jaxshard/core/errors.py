"""The library's own error types, and helpers for raising errors."""

import contextlib
from collections.abc import Iterator

from jaxshard.core.text import printable


class UnknownOptionError(TypeError):
    """A name that is neither an option nor a config field."""


class DamagedError(ValueError):
    """Stored data is not what was written, so trying again will not help."""


@contextlib.contextmanager
def printable_errors() -> Iterator[None]:
    """Escapes control characters in an error and its causes, which may quote a file or a server."""
    try:
        yield
    except Exception as error:
        chain: list[BaseException] = [error]
        for link in chain:
            link.args = tuple(printable(a) if isinstance(a, str) else a for a in link.args)
            chain += [e for e in (link.__cause__, link.__context__) if e and e not in chain]
        raise


def check_count(name: str, value: object) -> None:
    """Raises unless the argument called `name` is a positive `int`."""
    if type(value) is not int or value < 1:
        raise ValueError(f"{name}={value!r}: give a whole number from 1 up.")
