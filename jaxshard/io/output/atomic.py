"""Replacing files in a folder so that a failure, even a kill, leaves the old ones or the new.

The new files are written in a hidden staging folder. A journal, which lists the old files to
remove, then marks them as complete. From then on any later process can finish the exchange.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

_PREFIX, _LOCK, _JOURNAL = ".jaxshard-writing-", "lock", "leaving.json"


@contextlib.contextmanager
def replacing(folder: Path, marker: str, old_names: Callable[[], list[str]]) -> Iterator[Path]:
    """Yields a folder to write in, whose entries then replace those that `old_names()` lists.

    The `marker` file is removed first and added last, so a folder that has it is complete.
    """
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))
    with filelock.FileLock(staging / _LOCK):
        try:
            (staging / "new").mkdir()
            yield staging / "new"
            new_names = [entry.name for entry in (staging / "new").iterdir()]
            (staging / "plan").write_text(json.dumps([marker, *old_names(), *new_names]))
            _fsync_all(staging)
        except BaseException:
            shutil.rmtree(folder if created else staging, ignore_errors=True)
            raise
        (staging / "plan").rename(staging / _JOURNAL)
        _exchange(staging)
    shutil.rmtree(staging, ignore_errors=True)


def finish_interrupted(folder: Path, *, discard_partial: bool = False) -> None:
    """Completes an exchange whose writer died. `discard_partial` also deletes unfinished writes."""
    for staging in folder.glob(f"{_PREFIX}*"):
        complete = (staging / _JOURNAL).exists()
        if complete or discard_partial:
            try:
                with filelock.FileLock(staging / _LOCK, timeout=60 if complete else 0):
                    if (staging / _JOURNAL).exists():
                        _exchange(staging)
            except filelock.Timeout:  # its writer is still running
                continue
            shutil.rmtree(staging, ignore_errors=True)


def _exchange(staging: Path) -> None:
    """Moves the old files out and the new ones in. It is safe to repeat from any point."""
    folder, new, old = staging.parent, staging / "new", staging / "old"
    emptied = staging / "emptied"  # the name that `old` takes once all the old files are in it
    marker, *others = json.loads((staging / _JOURNAL).read_text())
    if not emptied.exists():
        old.mkdir(exist_ok=True)
        for name in (Path(name).name for name in (marker, *others)):
            if name not in ("", "..") and os.path.lexists(folder / name):
                (folder / name).rename(old / name)
        old.rename(emptied)
    for entry in sorted(new.iterdir(), key=lambda entry: entry.name == marker):
        entry.rename(folder / entry.name)
    (staging / _JOURNAL).unlink()


def _fsync_all(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file() and path.name != _LOCK:
            with path.open("rb+") as file:
                os.fsync(file.fileno())
