"""Runs a function in one process or in all, and tells every process its result or its error."""

import itertools
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax._src.distributed import global_state

from jaxshard.core.errors import DamagedError

T = TypeVar("T")
_GROUP_NUMBERS = itertools.count()
_TIMEOUT_MS = 6 * 3600 * 1000  # the runtime itself notices a process that dies
# An error in another process is raised here as the first of these types that it had.
_ERROR_TYPES = (DamagedError, ValueError, FileExistsError, FileNotFoundError, OSError, Exception)


class ProcessGroup:
    """Coordinates all processes for one task, such as a save.

    Every process must create its groups in the same order, and make the same calls on each. They
    talk through JAX's coordinator and not the devices, so a background thread can use a group.
    """

    def __init__(self) -> None:
        self._name, self._rounds = f"jaxshard/{next(_GROUP_NUMBERS)}", itertools.count()

    def first(self, function: Callable[[], Any]) -> Any:
        """Runs in the first process. All get its result, which must be JSON, or its error."""
        results = self.each(function if jax.process_index() == 0 else lambda: None)
        return results[0] if results else None

    def each(self, function: Callable[[], T | None]) -> list[T]:
        """Runs in every process. All get the results that are not None, or the error of any."""
        if jax.process_count() == 1:
            return [] if (result := function()) is None else [result]
        try:
            result = function()
        except Exception as error:
            kind = next(
                number for number, kind in enumerate(_ERROR_TYPES) if isinstance(error, kind)
            )
            self._exchange(None, (kind, str(error)))
            raise
        return self._exchange(result, None)

    def _exchange(self, result: T | None, failure: tuple[int, str] | None) -> list[T]:
        client: Any = global_state.client
        name, index = f"{self._name}/{next(self._rounds)}", jax.process_index()
        if failure or index == 0 or result is not None:
            client.key_value_set(f"{name}/{index}", json.dumps([index, result, failure]))
        client.wait_at_barrier(name, _TIMEOUT_MS)
        reports = sorted(json.loads(text) for _, text in client.key_value_dir_get(name))
        if failures := [(process, *failed) for process, _, failed in reports if failed]:
            # Callers go on after a `DamagedError`, so any other error takes precedence over it.
            process, kind, message = max(failures, key=lambda failed: failed[1])
            if not failure or failure[0] < kind:
                raise _ERROR_TYPES[kind](f"{message} (In process {process}.)")
        return [result for _, result, _ in reports if result is not None]
