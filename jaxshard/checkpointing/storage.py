"""Keeps steps in a local folder or a bucket, so that each appears and disappears atomically."""

import abc
import itertools
import os
import re
import secrets
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jaxshard.checkpointing.locks import Lease, Lock, lock_folder
from jaxshard.core.paths import as_url, local_path
from jaxshard.io.formats import manifests, stores

if TYPE_CHECKING:
    from tensorstore import KvStore

STATE, MANIFEST = "state/", f"about/{manifests.NAME}"
_STEP_FILES = {"state", "about", "_CHECKPOINT_METADATA", "commit_success.txt", ".DS_Store"}


class Listing(NamedTuple):
    """The numbered folders of a storage."""

    complete: list[int]  # steps with a manifest, in order
    broken: list[int]  # steps that have lost theirs
    foreign: dict[int, list[str]]  # the files in numbered folders that belong to no step


class CheckpointStorage(abc.ABC):
    """The place that holds a run's steps. Anyone may read it, and the lock's holder may change it.

    A base of frozen weights is handled like a step, with a name in place of a number.
    """

    location: stores.Location

    @abc.abstractmethod
    def contents(self) -> dict[str, set[str]]:
        """Returns the names inside each finished folder, and `MANIFEST` if it has one."""

    @abc.abstractmethod
    def store(self, step: int | str, finished: bool = True) -> "KvStore":
        """Opens a step's folder."""

    @abc.abstractmethod
    def lock(self, wait: bool) -> Lock:
        """Takes the writer's lock. Raises FileExistsError if another run has it."""

    @abc.abstractmethod
    def begin(self, step: int | str) -> None:
        """Creates an unfinished step, which readers do not see."""

    @abc.abstractmethod
    def finish(self, step: int | str) -> None:
        """Makes an unfinished step visible."""

    @abc.abstractmethod
    def withdraw(self, step: int | str) -> None:
        """Makes a step unfinished again, so that `discard_unfinished` deletes it."""

    @abc.abstractmethod
    def discard_unfinished(self) -> None: ...

    @abc.abstractmethod
    def rename(self, step: int, name: str) -> None: ...

    def list_steps(self) -> Listing:
        folders = {int(n): names for n, names in self.contents().items() if _is_number(n)}
        unknown = {step: names - _STEP_FILES - {MANIFEST} for step, names in folders.items()}
        foreign = {step: sorted(names) for step, names in unknown.items() if names}
        complete = sorted(step for step, names in folders.items() if MANIFEST in names)
        broken = sorted({step for step, names in folders.items() if names} - {*complete, *foreign})
        return Listing(complete, broken, foreign)

    def set_aside(self, step: int, fault: str = "damaged") -> str:
        """Renames a step to a free name such as `7.damaged`, which it returns."""
        names = (f"{step}.{fault}" + f"-{number}" * bool(number) for number in itertools.count())
        taken = self.contents()
        name = next(name for name in names if name not in taken)
        self.rename(step, name)
        return name


def open_storage(location: str | os.PathLike) -> CheckpointStorage:
    """Returns the storage for a local path, or for a `gs://` or `s3://` URL."""
    url = as_url(location)
    if url is None:
        return _Folder(local_path(location).absolute())
    if not url.startswith(("gs://", "s3://")):
        raise ValueError(f"Checkpoints cannot reach {url!r}. Give a local path, gs:// or s3://.")
    return _Bucket(url.rstrip("/"))


def new_base_name() -> str:
    return f"base-{secrets.token_hex(8)}"


def is_base(name: str) -> bool:
    return re.fullmatch("base-[0-9a-f]{16}", name) is not None


def _is_number(name: str) -> bool:
    return name.isdecimal() and name == str(int(name))


class _Folder(CheckpointStorage):
    """A step is written and deleted under a hidden name, and renamed in between."""

    location: Path
    _UNFINISHED = ".jaxshard-unfinished-"

    def __init__(self, location: Path) -> None:
        self.location = location

    def _path(self, step: int | str, finished: bool) -> Path:
        return self.location / f"{'' if finished else self._UNFINISHED}{step}"

    def contents(self) -> dict[str, set[str]]:
        found = {}
        for folder in _entries(self.location):
            names = {path.name for path in _entries(folder)} if _is_number(folder.name) else set()
            exists = Path.exists if names else os.path.exists  # ignores others' permissions
            names |= {MANIFEST} if exists(folder / MANIFEST) else set()
            if folder.is_dir():  # asked last, as the writer may have withdrawn it meanwhile
                found[folder.name] = names
        return found

    def store(self, step: int | str, finished: bool = True) -> "KvStore":
        return stores.open_store(self.location) / f"{self._path(step, finished).name}/"

    def lock(self, wait: bool) -> Lock:
        self.location.mkdir(parents=True, exist_ok=True)
        return lock_folder(self.location, wait)

    def begin(self, step: int | str) -> None:
        self._path(step, False).mkdir()

    def finish(self, step: int | str) -> None:
        self._path(step, False).rename(self._path(step, True))
        if sys.platform != "win32":  # else a power cut could undo this, and not the pruning
            folder = os.open(self.location, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def withdraw(self, step: int | str) -> None:
        self._path(step, True).rename(self._path(step, False))

    def discard_unfinished(self) -> None:
        # The second pattern is what format version 1 left.
        for pattern in (f"{self._UNFINISHED}*", "[0-9]*.orbax-checkpoint-tmp*"):
            for path in self.location.glob(pattern):
                if path.is_symlink():
                    path.unlink()
                shutil.rmtree(path, ignore_errors=True)

    def rename(self, step: int, name: str) -> None:
        self._path(step, True).rename(self.location / name)


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


class _Bucket(CheckpointStorage):
    """Nothing can be renamed here, so a marker hides a step while it is written or deleted."""

    _MARKER = "unfinished"

    def __init__(self, location: str) -> None:
        self.location = location
        try:
            self._root = stores.open_store(location)
        except ValueError:
            raise ValueError(f"{location!r} names no valid bucket. Check its spelling.") from None

    def _keys(self) -> dict[str, list[str]]:
        """Lists the objects, grouped by their top folder."""
        try:
            keys = self._root.list().result()
        except ValueError as error:
            raise OSError(
                f"Cannot list {self.location} ({stores.cause_of(error)}). Check the bucket's name, "
                "your credentials and the network."
            ) from None
        found: dict[str, list[str]] = {}
        for key in keys:
            folder, _, rest = key.decode().partition("/")
            if rest:
                found.setdefault(folder, []).append(rest)
        return found

    def contents(self) -> dict[str, set[str]]:
        return {
            folder: {key.partition("/")[0] for key in keys} | {MANIFEST}.intersection(keys)
            for folder, keys in self._keys().items()
            if self._MARKER not in keys
        }

    def store(self, step: int | str, finished: bool = True) -> "KvStore":
        return self._root / f"{step}/"

    def lock(self, wait: bool) -> Lock:
        return Lease(self._root, self.location, wait)

    def begin(self, step: int | str) -> None:
        self.store(step)[self._MARKER] = b"jaxshard"

    withdraw = begin

    def finish(self, step: int | str) -> None:
        del self.store(step)[self._MARKER]

    def discard_unfinished(self) -> None:
        for folder, keys in self._keys().items():
            if (_is_number(folder) or is_base(folder)) and self._MARKER in keys:
                store = self.store(folder)
                for deletion in [store.write(key, None) for key in keys if key != self._MARKER]:
                    deletion.result()
                del store[self._MARKER]

    def rename(self, step: int, name: str) -> None:
        for key in self._keys()[str(step)]:
            self._root[f"{name}/{key}"] = self.store(step)[key]
        self.withdraw(step)
        self.discard_unfinished()
