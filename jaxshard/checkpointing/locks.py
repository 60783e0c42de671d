"""Locks that let one run at a time write checkpoints, and that end when their holder dies."""

import contextlib
import errno
import secrets
import threading
import time
import weakref
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from jaxshard.io.formats import stores

if TYPE_CHECKING:
    from tensorstore import KvStore

_NAME = ".jaxshard-writer"
_GRACE_SECONDS = 1.0  # a reader holds the lock for an instant, to set a damaged step aside
_BEAT_SECONDS, _BEATS_MISSED = 5.0, 4


def _busy_error(location: stores.Location) -> FileExistsError:
    return FileExistsError(
        f"Another run is writing checkpoints in {location}. Give each run its own folder, or end "
        "the other one; within one program, close() its Checkpoints."
    )


class _FolderLock:
    """The system's lock on a file, which ends with the process."""

    def __init__(self, folder: Path, wait: bool) -> None:
        self._lock = filelock.FileLock(folder / _NAME, thread_local=False)
        try:
            self._lock.acquire(timeout=_GRACE_SECONDS * wait)
        except filelock.Timeout:
            raise _busy_error(folder) from None

    def confirm(self) -> None:
        """Does nothing, as this lock cannot be lost."""

    def release(self) -> None:
        self._lock.release()


class Lease:
    """A lock for buckets: a small object that its holder keeps rewriting, as a heartbeat.

    With `wait`, a newcomer watches the object, and takes over if it misses several beats.
    """

    def __init__(self, store: "KvStore", location: stores.Location, wait: bool) -> None:
        self._store, self._location = store, location
        self._token, self._mutex, self._released = secrets.token_hex(), threading.Lock(), False
        seen = self._read()
        for _ in range(_BEATS_MISSED * 4 * wait):
            if not seen.value:
                break
            time.sleep(_BEAT_SECONDS / 4)
            before, seen = seen, self._read()
            if seen.value and seen.value != before.value:
                raise _busy_error(location)
        if (seen.value and not wait) or not self._rewrite(seen):
            if not self._read().value:  # on S3, a missing bucket looks like a lost race
                raise OSError(f"Cannot write in {location}. Check the bucket's name.")
            raise _busy_error(location)
        threading.Thread(target=_keep_alive, args=(weakref.ref(self),), daemon=True).start()

    def _read(self) -> "KvStore.ReadResult":
        return self._store.read(_NAME).result()

    def _rewrite(self, seen: "KvStore.ReadResult", keep: bool = True) -> bool:
        """Writes a beat, or deletes the object, unless someone has changed it since `seen`."""
        value = f"{self._token} {time.time_ns()}" if keep else None
        stamp = self._store.write(_NAME, value, if_equal=seen.stamp.generation).result()
        # With no generation, another write came first. That may be this very one, if its answer
        # was lost and the client sent it again.
        return bool(stamp.generation) or self._has_token(self._read())

    def _has_token(self, seen: "KvStore.ReadResult") -> bool:
        return seen.value.startswith(self._token.encode())

    def _renew(self, keep: bool) -> bool:
        with self._mutex:
            if self._released:
                return False
            seen, self._released = self._read(), not keep
            return self._has_token(seen) and self._rewrite(seen, keep)

    def confirm(self) -> None:
        """Raises FileExistsError if this process stalled for so long that another took over."""
        if not self._renew(keep=True):
            raise _busy_error(self._location)

    def release(self) -> None:
        with contextlib.suppress(ValueError):  # if it is unreachable, it expires by itself
            self._renew(keep=False)
        self._released = True


# A lock that has been acquired. It is also released when it is garbage-collected.
Lock = _FolderLock | Lease


def lock_folder(folder: Path, wait: bool) -> Lock:
    """Takes the system's lock or, on a file system that has none, a lease."""
    try:
        return _FolderLock(folder, wait)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    return Lease(stores.open_store(folder), folder, wait)


def _keep_alive(reference: "weakref.ref[Lease]") -> None:
    while True:
        time.sleep(_BEAT_SECONDS)
        if (lease := reference()) is None:
            return
        try:
            lease.confirm()
        except FileExistsError:
            return
        except ValueError:  # the network may be back for the next beat
            pass
        del lease
