"""Pausing Python's garbage collector while many lasting objects are made."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For a large import or trace, during which the collector would scan the whole heap many times.

    Only objects in reference cycles wait for the end of the block. Keep large arrays out of it.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
