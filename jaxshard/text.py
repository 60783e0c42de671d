"""Showing text that came from a user or a checkpoint."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """The text with control characters escaped, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def some(names: Iterable[str], most: int = 8) -> str:
    """A few names for a message. They come from a file, so control characters are escaped."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
