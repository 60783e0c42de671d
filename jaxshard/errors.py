"""Errors that are a user's to mend."""

from typing import Any


class UnknownOptionError(TypeError):
    """A name that is neither an option nor a config field."""


def check_count(name: str, value: Any) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name}={value!r}: give a whole number from 1 up.")
