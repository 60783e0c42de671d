"""Doing something in several processes so that all learn how it went."""

import itertools
import json
from collections.abc import Callable
from typing import Any

import jax
from jax._src.distributed import global_state

from jaxshard.core.errors import DamagedError

_TEAMS = itertools.count()
_PATIENCE_MS = 6 * 3600 * 1000  # the runtime itself notices a process that dies
_KINDS = (DamagedError, ValueError, FileExistsError, FileNotFoundError, OSError, Exception)


class ProcessGroup:
    """All processes, for one job. Each makes its teams in one order, and makes the same calls.

    It talks through the coordinator and not the devices, so it may work in a background thread.
    """

    def __init__(self) -> None:
        self._name, self._rounds = f"jaxshard/{next(_TEAMS)}", itertools.count()

    def first(self, function: Callable[[], Any]) -> Any:
        """Runs in the first process. All get its result, which must be JSON, or its error."""
        results = self.each(function if jax.process_index() == 0 else lambda: None)
        return results[0] if results else None

    def each(self, function: Callable[[], Any]) -> list[Any]:
        """Runs in every process. All get the results that are not None, or the error of any."""
        if jax.process_count() == 1:
            return [] if (result := function()) is None else [result]
        try:
            result = function()
        except Exception as error:
            kind = next(number for number, kind in enumerate(_KINDS) if isinstance(error, kind))
            self._exchange(None, [kind, str(error)])
            raise
        return self._exchange(result, None)

    def _exchange(self, result: Any, failure: Any) -> list[Any]:
        client: Any = global_state.client
        name, own = f"{self._name}/{next(self._rounds)}", jax.process_index()
        if failure or own == 0 or result is not None:
            client.key_value_set(f"{name}/{own}", json.dumps([own, result, failure]))
        client.wait_at_barrier(name, _PATIENCE_MS)
        reports = sorted(json.loads(text) for _, text in client.key_value_dir_get(name))
        if failures := [(process, *failed) for process, _, failed in reports if failed]:
            # Damage comes last: all processes go on after it, so it must be the only trouble.
            process, kind, message = max(failures, key=lambda failed: failed[1])
            if not failure or failure[0] < kind:
                raise _KINDS[kind](f"{message} (In process {process}.)")
        return [result for _, result, _ in reports if result is not None]
