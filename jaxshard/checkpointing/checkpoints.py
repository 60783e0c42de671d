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

import jax

from jaxshard.checkpointing import extras, settings
from jaxshard.checkpointing.fitting import fitted, unrounded
from jaxshard.checkpointing.history import History
from jaxshard.checkpointing.locks import Lock
from jaxshard.checkpointing.state import State
from jaxshard.checkpointing.steps import FROZEN_WEIGHTS, StoredStep, damage_in
from jaxshard.checkpointing.storage import shelf_at
from jaxshard.checkpointing.writing import Snapshot, write_step
from jaxshard.core.errors import DamagedError, printable_errors
from jaxshard.core.text import printable, some
from jaxshard.io.formats import stores
from jaxshard.sharding.processes import ProcessGroup


class Checkpoints:
    """A folder with a checkpoint for each of the latest `keep` steps, or for all if it is None.

    This object is one run, or goes on with the run that it restores, and prunes only that run's
    steps. A step with NaNs or infinities never takes the place of one without.

    The folder may be a `gs://` or `s3://` URL. From its first save until `close`, or the end of
    the `with` block, this is the folder's only writer. With several processes, all make every
    call, and the folder must be one that they share.
    """

    def __init__(self, folder: str | os.PathLike, *, keep: int | None = 3) -> None:
        if keep is not None and (not isinstance(keep, int) or keep < 1):
            raise ValueError(f"keep={keep!r}: give a whole number from 1 up, or None to keep all.")
        self._shelf = shelf_at(folder)
        self.folder, self.keep = self._shelf.location, keep
        self._lock: Lock | None = None
        self._pending: concurrent.futures.Future | None = None
        self._newest_seen: int | None = None  # in the folder, when we last looked
        self._found_damaged: set[int] = set()
        self._runs: set[str | None] = set()  # whose steps this has saved or restored
        self._history = History(self._shelf)  # good while this holds the lock

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    @property
    def steps(self) -> list[int]:
        """The steps that were saved whole, in order. It waits for a save in progress."""
        self.wait()
        listed = self._shelf.survey()[0]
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

    def save(self, step: int, model: Any, optimizer: Any = None, extra: Any = None) -> None:
        """Copies the state to host memory and returns; the next step may donate it at once.

        Args:
            model: An NNX object, or a dict of them by name. So is `optimizer`.
            extra: Numbers, text, arrays and random keys, in lists, tuples and dicts.
        """
        self.wait()
        step, state, team = operator.index(step), State.of(model, optimizer), ProcessGroup()
        manifest = {
            "tensors": state.descriptions(),
            "settings": settings.of(state),
            "extra": extras.encoded(extra),
        }
        manifest["run"], earlier = team.first(functools.partial(self._make_way, step))
        frozen = [entry.name for entry in state.entries if entry.is_frozen]
        snapshot = Snapshot(step, manifest, state.shares(), frozen, earlier)
        worker = concurrent.futures.ThreadPoolExecutor(1, "jaxshard-checkpoint")
        self._pending = worker.submit(self._write, team, snapshot)
        worker.shutdown(wait=False)

    @printable_errors()
    def restore(
        self,
        model: Any,
        optimizer: Any = None,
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
        team, state, allowed = ProcessGroup(), State.of(model, optimizer), _as_names(allow_changes)
        damage, diverged = dict[int, str](), dict[int, str]()
        while True:
            listed, broken = team.first(lambda: self._shelf.survey()[:2])
            # A step that the writer pruned while we read it only looked damaged.
            damage = {n: cause for n, cause in damage.items() if n in listed + broken}
            left = [n for n in listed + broken if n not in damage | diverged and step in (None, n)]
            if not left:
                raise self._nothing_to_restore(step, listed, diverged | damage)
            if step is None and (cause := self._divergence(team, max(left), state)):
                diverged[max(left)] = cause
                continue
            try:
                extra = self._restore(team, max(left), state, allowed)
                break
            except DamagedError as error:
                damage[max(left)] = str(error)
        self._newest_seen = max(listed)
        notes = list((diverged | damage).values())
        if damage:
            self._found_damaged |= damage.keys()
            notes.append(team.first(functools.partial(self._try_setting_aside, damage)))
        if notes:
            news = f"RESTORED THE EARLIER STEP {max(left)}, the newest of {sorted(left)}."
            warnings.warn(printable(" ".join([news, *notes])), stacklevel=3)
        return max(left), extra

    def _divergence(self, team: ProcessGroup, step: int, state: State) -> str | None:
        names = team.first(lambda: History(self._shelf).diverged(step))
        trained = {entry.name for entry in state.entries if entry.is_trained}
        return _not_finite(step, [name for name in names if name in trained])

    def _restore(
        self, team: ProcessGroup, step: int, state: State, allowed: Literal[True] | list[str]
    ) -> Any:
        opened = []

        def fill() -> None:
            stored = StoredStep.open(self._shelf, step)
            tensors = fitted(state, stored)
            saved = stored.manifest.get("settings", {})
            settings.check(saved, settings.of(state), allowed, stored.name)
            if allowed is not True and "param_dtype" not in allowed:
                tensors = unrounded(state, tensors, stored)
            opened.append((stored.run, extras.decoded(stored.manifest["extra"], stored.name)))
            state.fill(tensors, stored.bases if allowed is not True and "base" in allowed else ())

        with state.undone_on_failure():
            team.each(fill)
        run, extra = opened[0]
        self._runs.add(run)
        return extra

    def _nothing_to_restore(
        self, step: int | None, listed: list[int], damage: dict[int, str]
    ) -> Exception:
        if not damage:
            which = "any step" if step is None else f"step {step}, only for {listed}"
            return FileNotFoundError(
                f"{self.folder} has no checkpoint for {which}. Check latest_step before restoring."
            )
        earlier = [n for n in listed if n < min(damage)]
        cure = "No earlier step exists. Copy a whole one here, or start anew in another folder."
        if earlier:
            cure = f"The earlier steps are {earlier}. Leave out step= for the newest whole one."
        if any(FROZEN_WEIGHTS in cause for cause in damage.values()):
            cure += (
                " If the model has those frozen weights already, as when it is loaded from the "
                "same source, pass allow_changes=['base'] to restore the rest."
            )
        return DamagedError(f"{' '.join(damage.values())} {cure}")

    def _try_setting_aside(self, steps: Iterable[int]) -> str:
        """A reader may have no right to write, and must not wait for the writer."""
        try:
            with contextlib.ExitStack() as stack:
                if self._lock is None:
                    stack.callback(self._shelf.lock(wait=False).release)
                # A writer may have been here since, and saved these steps anew.
                still = [step for step in steps if damage_in(self._shelf, step)]
                names = some(map(self._shelf.set_aside, still))
                return f"What is damaged now lies in {names}." if still else "It is whole again."
        except (OSError, ValueError):
            return "What is damaged stays where it is, until a save sets it aside."

    def _make_way(self, step: int) -> tuple[str | None, int | None]:
        """Takes the folder, and sets aside what is damaged or diverged and in the way.

        Returns the new step's run, and the step whose bases it may share.
        """
        had_lock = self._lock is not None
        with stores.writing(self.folder):
            self._lock = self._lock or self._shelf.lock(wait=True)
            self._lock.confirm()
        if not had_lock:
            self._history = History(self._shelf)
        try:
            in_the_way = self._check_way(step, had_lock)
            newest = self._history.newest(sorted({*self._shelf.survey()[0]} - {*in_the_way}))
        except BaseException:
            if not had_lock:
                self.close()
            raise
        with stores.writing(self.folder):
            self._discard_unused()
            for number, (why, cause) in in_the_way.items():
                name = self._shelf.set_aside(number, why)
                warnings.warn(printable(f"{cause} It now lies in {name!r}."), stacklevel=5)
        self._found_damaged.clear()
        self._history.forget(step)
        run = newest.run if newest and newest.run in self._runs else secrets.token_hex(8)
        self._runs.add(run)
        return run, self._history.newest_with_a_base()

    def _check_way(self, step: int, had_lock: bool) -> dict[int, tuple[str, str]]:
        """The steps to set aside, each with its fault in a word and in a sentence."""
        listed, broken, others = self._shelf.survey()
        for number, names in others.items():
            raise FileExistsError(
                f"{self.folder}/{number} holds {some(names)}, which would be deleted as an old "
                "step. Move that away, or choose another folder."
            )
        if (
            not had_lock
            and self._newest_seen is not None
            and max([-1, *listed]) > self._newest_seen
        ):
            raise FileExistsError(
                f"Another run has saved step {listed[-1]} in {self.folder} since this one was "
                "there. Restore that step, or use another folder."
            )
        faults = {}
        for number in sorted(listed + broken, reverse=True):
            is_suspect = number >= step or number in broken or number in self._found_damaged
            if step >= 0 and is_suspect and (cause := damage_in(self._shelf, number)):
                faults[number] = "damaged", cause
            elif number >= step:
                record = self._history.record(number)
                is_ours = record is not None and record.run in self._runs
                if not (is_ours and (cause := _not_finite(number, self._history.diverged(number)))):
                    break
                faults[number] = "diverged", cause
        if step <= max([-1, *(number for number in listed if number not in faults)]):
            raise ValueError(
                f"Cannot save step {step}: steps count up from 0, and {self.folder} holds "
                f"{listed}. Save a later step, or use another folder."
            )
        return faults

    def _write(self, team: ProcessGroup, snapshot: Snapshot) -> None:
        step = snapshot.step
        try:
            write_step(team, self._shelf, self._lock, snapshot)
            team.first(functools.partial(self._publish, step))
        except Exception as error:
            # A program may end without the call that would raise this.
            logging.getLogger("jaxshard").error("Saving step %d: %s", step, printable(str(error)))
            if jax.process_index() == 0 and self._lock is not None:
                with contextlib.suppress(OSError, ValueError):
                    self._lock.confirm()
                    self._discard_unused()
            raise
        finally:
            snapshot.shares.clear()  # an error's traceback would keep the host copy

    def _publish(self, step: int) -> None:
        assert self._lock is not None
        with stores.writing(self.folder):
            self._lock.confirm()
            self._shelf.finish(step)
            self._newest_seen = step
            for old in self._history.superseded(step, self.keep) if self.keep else ():
                self._shelf.withdraw(old)
                self._history.forget(old)
            self._discard_unused()

    def _discard_unused(self) -> None:
        """Deletes unfinished and withdrawn steps, and then the bases that no step uses."""
        assert self._lock is not None
        self._shelf.discard_unfinished()
        if unused := self._history.unused_bases():
            self._lock.confirm()  # a successor's new base is unused too, until its step appears
            for base in unused:
                self._shelf.withdraw(base)
            self._shelf.discard_unfinished()


def _as_names(allow_changes: bool | str | Iterable[str]) -> Literal[True] | list[str]:
    if isinstance(allow_changes, str):
        return [allow_changes]
    return True if allow_changes is True else list(allow_changes or ())


def _not_finite(step: int, names: list[str]) -> str | None:
    return f"Step {step} has NaNs or infinities in {some(names, 2)}." if names else None
