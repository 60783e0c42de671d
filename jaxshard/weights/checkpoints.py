"""Training checkpoints, written by Orbax in the background and restored on any mesh."""

import contextlib
import copy
import dataclasses
import operator
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxshard.text import some
from jaxshard.weights import extras, orbax_format
from jaxshard.weights.json_files import read_json
from jaxshard.weights.tensors import Tensor
from jaxshard.weights.training_state import Entry, entries_of

FORMAT_VERSION = 1
_STATE, _ABOUT = "state", "about"
_OF_A_STEP = {_STATE, _ABOUT, "_CHECKPOINT_METADATA", "commit_success.txt", ".DS_Store"}
_MANIFEST = f"{_ABOUT}/{orbax_format.MANIFEST}"


class Checkpoints:
    """A folder with a checkpoint for each of the latest `keep` steps, or for all if it is None.

    Leaving the `with` block waits for the last save. With several processes, all make every call,
    and the folder must be one that they share.
    """

    def __init__(self, folder: str | os.PathLike, *, keep: int | None = 3) -> None:
        if keep is not None and (not isinstance(keep, int) or keep < 1):
            raise ValueError(f"keep={keep!r}: give a whole number from 1 up, or None to keep all.")
        if "://" in str(folder):
            raise ValueError(f"{folder} is no local path. Mount the storage, and give its path.")
        self.folder, self.keep = Path(folder).expanduser().absolute(), keep
        self._manager: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    @property
    def steps(self) -> list[int]:
        """The steps that are saved whole, in order. It waits for a save in progress."""
        self.wait()
        found = self.folder.glob(f"*/{_MANIFEST}")
        return sorted(int(name) for path in found if (name := path.parents[1].name).isdecimal())

    @property
    def latest_step(self) -> int | None:
        """The newest whole step, or None if there is none."""
        return max(self.steps, default=None)

    def wait(self) -> None:
        """Returns once the last save is on disk, and raises if it failed."""
        if self._manager is not None:
            with self._reporting_failure():
                self._manager.wait_until_finished()

    def close(self) -> None:
        """Waits for the last save, as leaving the `with` block does."""
        self.wait()
        if self._manager is not None:
            self._manager.close()
            self._manager = None

    def save(self, step: int, model: Any, optimizer: Any = None, extra: Any = None) -> None:
        """Copies the state to host memory and returns; the next step may donate it at once.

        `extra` holds numbers, text, arrays and random keys, in lists, tuples and dicts.
        """
        import orbax.checkpoint as ocp

        step, latest = operator.index(step), self.latest_step
        if step < 0 or (latest is not None and step <= latest):
            raise ValueError(
                f"Cannot save step {step}: steps count up from 0, and {self.folder} holds "
                f"{self.steps}. Save a later step, or use another folder."
            )
        entries = entries_of(model, optimizer)
        parts = {name: _Part(entry, name) for entry in entries for name in entry.stored.names}
        if len(parts) < sum(len(entry.stored.names) for entry in entries):
            raise ValueError(
                "This holds several models with the same tensor names. Save each apart."
            )
        manifest = {
            "format_version": FORMAT_VERSION,
            "tensors": {name: part.description() for name, part in parts.items()},
            "extra": extras.encoded(extra),
        }
        tree = {name: part.for_orbax() for name, part in parts.items()}
        chunked = dict.fromkeys(tree, ocp.SaveArgs(chunk_byte_size=orbax_format.CHUNK_BYTES))
        items = {_STATE: ocp.args.PyTreeSave(tree, chunked), _ABOUT: ocp.args.JsonSave(manifest)}
        self._check_folder()
        self._manager = self._manager or self._open()
        with self._reporting_failure():
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def restore(
        self, model: Any, optimizer: Any = None, step: int | None = None
    ) -> tuple[int, Any]:
        """Fills the model and the optimizer in place, and returns `(step, extra)`.

        Build them as they were saved, adapters included, on any mesh. By default it takes the
        latest step.
        """
        steps = self.steps
        if not steps or (step is not None and step not in steps):
            which = "any step" if step is None else f"step {step}, only for {steps}"
            raise FileNotFoundError(
                f"{self.folder} has no checkpoint for {which}. Check latest_step before restoring."
            )
        step = steps[-1] if step is None else int(step)
        manifest = read_json(self.folder / str(step) / _MANIFEST)
        orbax_format.check_version(manifest, FORMAT_VERSION, self.folder / str(step))
        described = manifest.get("tensors", ())
        tensors = orbax_format.described_tensors(self.folder / str(step) / _STATE, described)
        if optimizer is None:
            tensors = {name: t for name, t in tensors.items() if name.startswith("model.")}
        entries = entries_of(model, optimizer)
        _check_fit(entries, tensors, described, f"Step {step} in {self.folder}")
        for entry in entries:
            entry.restore(tensors)
        return step, extras.decoded(manifest["extra"])

    def _check_folder(self) -> None:
        """Orbax takes any numbered folder for a step, and would delete it in time."""
        for path in self.folder.glob("*"):
            is_step = path.name.isdecimal() and path.is_dir()
            if is_step and (others := sorted(set(os.listdir(path)) - _OF_A_STEP)):
                raise FileExistsError(
                    f"{path} holds {some(others)}, which would be deleted as an old step. Move "
                    "that away, or choose another folder."
                )

    def _open(self) -> Any:
        import orbax.checkpoint as ocp

        if jax.process_index() == 0:
            self._discard_partial()
        options = ocp.CheckpointManagerOptions(max_to_keep=self.keep)
        handlers = {
            _STATE: orbax_format.tree_handler(_Part, _part_handler()),
            _ABOUT: ocp.JsonCheckpointHandler(filename=orbax_format.MANIFEST),
        }
        return ocp.CheckpointManager(self.folder, options=options, item_handlers=handlers)

    def _discard_partial(self) -> None:
        for path in self.folder.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(path, ignore_errors=True)

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            self._manager = None  # it would raise the same again
            if jax.process_index() == 0:
                self._discard_partial()
            raise OSError(
                f"Could not write a checkpoint in {self.folder} ({orbax_format.cause_of(error)}). "
                "The earlier ones are whole. Free some space, and save again."
            ) from error


@dataclasses.dataclass(eq=False)
class _Part:
    """One tensor of an entry, which takes its stored shape only when Orbax comes to it."""

    entry: Entry
    name: str

    def description(self) -> dict[str, Any]:
        stored, bound_to = self.entry.stored, self.entry.bound_to
        own = {"shape": stored.stored_shape, "dtype": stored.variable.get_value().dtype.name}
        return own | ({} if bound_to is None else {"bound_to": bound_to})

    def for_orbax(self) -> Any:
        """Orbax refuses an array that only one of several processes has, unless it is NumPy's."""
        if jax.process_count() > 1 and self.entry.array.is_fully_addressable:
            return np.array(self.entry.stored.tensors()[self.name].read())
        return self


def _part_handler() -> Any:
    import orbax.checkpoint as ocp

    class OneEntryAtATime(ocp.type_handlers.ArrayHandler):
        """So the devices need room for a copy of one array, and not of the whole state."""

        async def serialize(self, values: Sequence[Any], infos: Any, args: Any = None) -> list:
            by_entry: dict[int, list[Any]] = {}
            for work in zip(values, infos, args, strict=True):
                by_entry.setdefault(id(work[0].entry), []).append(work)
            writes: list[Any] = []
            for group in by_entry.values():
                parts, own_infos, own_args = zip(*group, strict=True)
                entry = parts[0].entry
                arrays = dict(zip(entry.stored.names, entry.as_stored(), strict=True))
                # Each call writes from its own event loop, and loops cannot share a limiter's lock.
                limiter = copy.deepcopy(own_infos[0].byte_limiter)
                writes += await super().serialize(
                    [arrays[part.name] for part in parts],
                    [info.replace(byte_limiter=limiter) for info in own_infos],
                    own_args,
                )
                for array in arrays.values():
                    array.delete()
            return writes

    return OneEntryAtATime(enable_write_sharding_file=False)


def _check_fit(entries: list[Entry], tensors: dict[str, Tensor], described: Any, what: str) -> None:
    """Before anything changes, so that a misfit leaves the model as it was."""
    ours = {name: entry for entry in entries for name in entry.stored.names}
    missing, unknown = sorted(ours.keys() - tensors.keys()), sorted(tensors.keys() - ours.keys())
    if missing or unknown:
        problems = [f"it lacks {some(missing, 4)}"] * bool(missing)
        problems += [f"nothing takes {some(unknown, 4)}"] * bool(unknown)
        raise ValueError(
            f"{what} does not fit: {'; '.join(problems)}. Build the model and the optimizer as "
            "they were saved, with the same adapters, dropout and wrt."
        )
    for name, entry in ours.items():
        if described[name].get("bound_to") != entry.bound_to:
            raise ValueError(
                f"{what} has optimizer state, {name!r}, that mixes its parameter's layers or "
                "padding. Restore it with the same pipeline and vocab_multiple, or without the "
                "optimizer."
            )
        if tensors[name].shape != entry.stored.stored_shape:
            raise ValueError(
                f"{what} holds {name!r} with shape {tensors[name].shape}, but here it is "
                f"{entry.stored.stored_shape}. Build the model with the same config."
            )
