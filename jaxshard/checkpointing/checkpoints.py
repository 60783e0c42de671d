"""Training checkpoints, written in the background and restored on any mesh."""

import concurrent.futures
import contextlib
import functools
import logging
import operator
import os
import secrets
import warnings
from collections.abc import Iterable
from typing import Any, Literal, Self

from jaxshard.checkpointing import extras, reading, settings
from jaxshard.checkpointing.fitting import match_tensors, refuse_rounding
from jaxshard.checkpointing.locks import Lock
from jaxshard.checkpointing.reading import History, StoredStep, find_damage
from jaxshard.checkpointing.state import Stateful, TrainState
from jaxshard.checkpointing.storage import open_storage
from jaxshard.checkpointing.writing import StepWriter
from jaxshard.core.errors import DamagedError, printable_errors
from jaxshard.core.text import printable, some
from jaxshard.io.formats import stores
from jaxshard.io.formats.manifests import Manifest
from jaxshard.sharding.processes import ProcessGroup


class Checkpoints:
    """A folder with a checkpoint for each of the latest `keep` steps, or for all if it is None.

    Each `Checkpoints` starts a new run, or continues the run that it restores, and deletes only
    that run's steps. A step with NaNs or infinities never takes the place of one without.

    The folder may be a `gs://` or `s3://` URL. From its first save until `close`, or the end of
    the `with` block, this is the folder's only writer. With several processes, all make every
    call, and the folder must be one that they share.
    """

    def __init__(self, folder: str | os.PathLike, *, keep: int | None = 3) -> None:
        if keep is not None and (not isinstance(keep, int) or keep < 1):
            raise ValueError(f"keep={keep!r}: give a whole number from 1 up, or None to keep all.")
        self._storage = open_storage(folder)
        self.folder, self.keep = self._storage.location, keep
        self._lock: Lock | None = None
        self._pending: concurrent.futures.Future[None] | None = None
        self._newest_seen: int | None = None  # the folder's newest step, when we last looked
        self._found_damaged: set[int] = set()
        self._runs: set[str | None] = set()  # the runs that this has saved or restored
        self._history = History(self._storage)  # valid while this holds the lock

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def steps(self) -> list[int]:
        """The steps that were saved whole, in order. It waits for a save in progress."""
        self.wait()
        listed = self._storage.list_steps().complete
        self._newest_seen = max(listed, default=-1)
        return listed

    @property
    def latest_step(self) -> int | None:
        """The newest of `steps`, or None if there is none."""
        return max(self.steps, default=None)

    def wait(self) -> None:
        """Returns once the last save is on disk, and raises if it failed."""
        if self._pending is not None:
            failure = self._pending.exception()  # an interrupt here leaves it pending
            self._pending = None
            if failure is not None:
                raise failure

    def close(self) -> None:
        """Waits for the last save and gives up the folder, as leaving the `with` block does."""
        try:
            self.wait()
        finally:
            if self._lock is not None and self._pending is None:
                self._lock.release()
                self._lock = None

    def save(
        self, step: int, model: Stateful, optimizer: Stateful | None = None, extra: Any = None
    ) -> None:
        """Copies the state to host memory, and writes it in the background.

        The next train step may donate the model and the optimizer as soon as this returns.

        Args:
            model: An NNX object, or a dict of them by name. So is `optimizer`.
            extra: Numbers, text, arrays and random keys, in lists, tuples and dicts.
        """
        # The writer needs it, and its thread could not import it once the program is exiting.
        import orbax.checkpoint  # noqa: F401

        self.wait()
        step, state, group = operator.index(step), TrainState.of(model, optimizer), ProcessGroup()
        manifest = Manifest(
            format_version=reading.FORMAT_VERSION,
            tensors={entry.name: entry.info() for entry in state.entries},
            settings=settings.record(state),
            extra=extras.encode(extra),
        )
        manifest["run"], earlier = group.first(functools.partial(self._prepare, step))
        frozen = [entry.name for entry in state.entries if entry.is_frozen]
        shards = state.to_host()
        writer = StepWriter(
            group, self._storage, self._lock, step, manifest, shards, frozen, earlier
        )
        executor = concurrent.futures.ThreadPoolExecutor(1, "jaxshard-checkpoint")
        self._pending = executor.submit(self._write, writer)
        executor.shutdown(wait=False)

    @printable_errors()
    def restore(
        self,
        model: Stateful,
        optimizer: Stateful | None = None,
        step: int | None = None,
        *,
        allow_changes: bool | str | Iterable[str] = (),
    ) -> tuple[int, Any]:
        """Fills the model and the optimizer in place, and returns `(step, extra)`.

        Build them as they were saved, adapters included, on any mesh. If this fails, they are as
        they were.

        Args:
            model: An NNX object, or a dict with some or all of those saved. So is `optimizer`.
            step: By default the newest that is whole and has not diverged. Passing over another
                gives a warning, and damaged ones are set aside.
            allow_changes: The settings, such as "max_position_embeddings", that are meant to
                differ from the saved ones; or True for all. "param_dtype" allows rounding to
                narrower types. "base", which True does not include, lets the model keep its own
                frozen weights where the stored ones are damaged.
        """
        self.wait()
        group, state = ProcessGroup(), TrainState.of(model, optimizer)
        damaged, diverged = dict[int, str](), dict[int, str]()  # each step's fault, in a sentence
        while True:
            listed, broken = group.first(lambda: self._storage.list_steps()[:2])
            # A step that the writer pruned while we read it only looked damaged.
            damaged = {n: cause for n, cause in damaged.items() if n in listed + broken}
            faults = diverged | damaged
            candidates = sorted(n for n in listed + broken if n not in faults and step in (None, n))
            if not candidates:
                raise self._nothing_to_restore(step, listed, faults)
            chosen = candidates[-1]
            if step is None and (cause := self._divergence(group, chosen, state)):
                diverged[chosen] = cause
                continue
            try:
                extra = self._restore(group, chosen, state, _as_names(allow_changes))
                break
            except DamagedError as error:
                damaged[chosen] = str(error)
        self._newest_seen = max(listed)
        notes = list(faults.values())
        if damaged:
            self._found_damaged |= damaged.keys()
            notes.append(group.first(functools.partial(self._try_setting_aside, damaged)))
        if notes:
            news = f"RESTORED THE EARLIER STEP {chosen}, the newest of {candidates}."
            warnings.warn(printable(" ".join([news, *notes])), stacklevel=3)
        return chosen, extra

    def _divergence(self, group: ProcessGroup, step: int, state: TrainState) -> str | None:
        """Says which weights or optimizer state are no longer finite in a step, if any."""
        names = group.first(lambda: History(self._storage).diverged(step))
        trained = {entry.name for entry in state.entries if entry.is_trained}
        return _not_finite(step, [name for name in names if name in trained])

    def _restore(
        self, group: ProcessGroup, step: int, state: TrainState, allowed: Literal[True] | list[str]
    ) -> Any:
        """Fills `state` from one step in all processes, or in none. Returns the step's `extra`."""
        run = extra = None

        def fill() -> None:
            nonlocal run, extra
            stored = StoredStep.open(self._storage, step)
            tensors = match_tensors(state, stored)
            run, extra = stored.run, extras.decode(stored.manifest["extra"], stored.name)
            if allowed is not True:
                saved = stored.manifest.get("settings", {})
                settings.check(saved, settings.record(state), allowed, stored.name)
                if "param_dtype" not in allowed:
                    tensors = refuse_rounding(state, tensors, stored)
            state.fill(tensors, stored.bases if allowed is not True and "base" in allowed else ())

        with state.rollback_on_failure():
            group.each(fill)
        self._runs.add(run)
        return extra

    def _nothing_to_restore(
        self, step: int | None, listed: list[int], faults: dict[int, str]
    ) -> Exception:
        if not faults:
            which = "any step" if step is None else f"step {step}, only for {listed}"
            return FileNotFoundError(
                f"{self.folder} has no checkpoint for {which}. Check latest_step before restoring."
            )
        earlier = [n for n in listed if n < min(faults)]
        advice = "No earlier step exists. Copy a whole one here, or start anew in another folder."
        if earlier:
            advice = f"The earlier steps are {earlier}. Leave out step= for the newest whole one."
        if any(reading.FROZEN_WEIGHTS in cause for cause in faults.values()):
            advice += (
                " If the model has those frozen weights already, as when it is loaded from the "
                "same source, pass allow_changes=['base'] to restore the rest."
            )
        return DamagedError(f"{' '.join(faults.values())} {advice}")

    def _try_setting_aside(self, steps: Iterable[int]) -> str:
        """Renames damaged steps, unless we may not write or another run is writing.

        Returns a sentence on how that went.
        """
        try:
            with contextlib.ExitStack() as stack:
                if self._lock is None:
                    stack.callback(self._storage.lock(wait=False).release)
                # A writer may have been here since, and saved these steps anew.
                still = [step for step in steps if find_damage(self._storage, step)]
                names = some(map(self._storage.set_aside, still))
                return f"What is damaged now lies in {names}." if still else "It is whole again."
        except (OSError, ValueError):
            return "What is damaged stays where it is, until a save sets it aside."

    def _prepare(self, step: int) -> tuple[str | None, int | None]:
        """Takes the lock, and sets aside damaged or diverged steps that block saving `step`.

        Returns the new step's run, and the step whose bases it may share.
        """
        had_lock = self._lock is not None
        with stores.writing(self.folder):
            self._lock = self._lock or self._storage.lock(wait=True)
            self._lock.confirm()
        if not had_lock:
            self._history = History(self._storage)
        try:
            blocking = self._blocking_steps(step, had_lock)
            remaining = sorted({*self._storage.list_steps().complete} - {*blocking}, reverse=True)
            newest = next(filter(None, map(self._history.record, remaining)), None)
        except BaseException:
            if not had_lock:
                self.close()
            raise
        with stores.writing(self.folder):
            self._discard_unused()
            for number, (fault, cause) in blocking.items():
                name = self._storage.set_aside(number, fault)
                warnings.warn(printable(f"{cause} It now lies in {name!r}."), stacklevel=5)
        self._found_damaged.clear()
        self._history.forget(step)
        run = newest.run if newest and newest.run in self._runs else secrets.token_hex(8)
        self._runs.add(run)
        return run, self._history.newest_with_a_base()

    def _blocking_steps(self, step: int, had_lock: bool) -> dict[int, tuple[str, str]]:
        """Raises if `step` may not be saved here.

        Returns the steps to set aside first, each with its fault as a word and as a sentence.
        """
        listed, broken, foreign = self._storage.list_steps()
        for number, names in foreign.items():
            raise FileExistsError(
                f"{self.folder}/{number} holds {some(names)}, which would be deleted as an old "
                "step. Move that away, or choose another folder."
            )
        seen = self._newest_seen
        if not had_lock and seen is not None and max(listed, default=-1) > seen:
            raise FileExistsError(
                f"Another run has saved step {listed[-1]} in {self.folder} since this one was "
                "there. Restore that step, or use another folder."
            )
        faults = {}
        for number in sorted(listed + broken, reverse=True):
            is_suspect = number >= step or number in broken or number in self._found_damaged
            if step >= 0 and is_suspect and (cause := find_damage(self._storage, number)):
                faults[number] = "damaged", cause
            elif number >= step:
                record = self._history.record(number)
                is_this_run = record is not None and record.run in self._runs
                if not (
                    is_this_run and (cause := _not_finite(number, self._history.diverged(number)))
                ):
                    break
                faults[number] = "diverged", cause
        if step <= max([-1, *(number for number in listed if number not in faults)]):
            raise ValueError(
                f"Cannot save step {step}: steps count up from 0, and {self.folder} holds "
                f"{listed}. Save a later step, or use another folder."
            )
        return faults

    def _write(self, writer: StepWriter) -> None:
        """Runs in the background thread."""
        step = writer.step
        try:
            writer.write()
            writer.processes.first(functools.partial(self._publish, step))
        except Exception as error:
            # A program may end without the call that would raise this.
            logging.getLogger("jaxshard").error("Saving step %d: %s", step, printable(str(error)))
            if self._lock is not None:  # which only the first process has
                with contextlib.suppress(OSError, ValueError):
                    self._lock.confirm()
                    self._discard_unused()
            raise
        finally:
            writer.shards.clear()  # an error's traceback would keep the host copy

    def _publish(self, step: int) -> None:
        """Makes a written step visible, and then deletes the steps that it replaces."""
        assert self._lock is not None
        with stores.writing(self.folder):
            self._lock.confirm()
            self._storage.finish(step)
            self._newest_seen = step
            for old in self._history.superseded(step, self.keep) if self.keep else ():
                self._storage.withdraw(old)
                self._history.forget(old)
            self._discard_unused()

    def _discard_unused(self) -> None:
        """Deletes unfinished and withdrawn steps, and then the bases that no step uses."""
        assert self._lock is not None
        self._storage.discard_unfinished()
        if unused := self._history.unused_bases():
            self._lock.confirm()  # a successor's new base is unused too, until its step appears
            for base in unused:
                self._storage.withdraw(base)
            self._storage.discard_unfinished()


def _as_names(allow_changes: bool | str | Iterable[str]) -> Literal[True] | list[str]:
    if isinstance(allow_changes, str):
        return [allow_changes]
    return True if allow_changes is True else list(allow_changes or ())


def _not_finite(step: int, names: list[str]) -> str | None:
    return f"Step {step} has NaNs or infinities in {some(names, 2)}." if names else None
