"""Replacing files in a folder so that a failure, even a kill, leaves the old ones or the new.

The new files are written in a hidden folder. A list of what must leave then marks them complete,
and the exchange that follows can be finished by whoever comes next.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

_PREFIX, _LOCK, _LEAVING = ".jaxshard-writing-", "lock", "leaving.json"


@contextlib.contextmanager
def replacing(folder: Path, keystone: str, leaving: Callable[[], list[str]]) -> Iterator[Path]:
    """Yields a folder to write in, whose entries then replace the names that `leaving` lists.

    The `keystone` file leaves first and arrives last, so a folder that has it is whole.
    """
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))
    with filelock.FileLock(staging / _LOCK):
        try:
            (staging / "new").mkdir()
            yield staging / "new"
            arriving = [entry.name for entry in (staging / "new").iterdir()]
            (staging / "plan").write_text(json.dumps([keystone, *leaving(), *arriving]))
            _flush(staging)
        except BaseException:
            shutil.rmtree(folder if created else staging, ignore_errors=True)
            raise
        (staging / "plan").rename(staging / _LEAVING)
        _exchange(staging)
    shutil.rmtree(staging, ignore_errors=True)


def finish_interrupted(folder: Path, *, discard_partial: bool = False) -> None:
    """Completes an exchange whose writer died. What a dead writer left half written may go."""
    for staging in folder.glob(f"{_PREFIX}*"):
        complete = (staging / _LEAVING).exists()
        if complete or discard_partial:
            try:
                with filelock.FileLock(staging / _LOCK, timeout=60 if complete else 0):
                    if (staging / _LEAVING).exists():
                        _exchange(staging)
            except filelock.Timeout:  # its writer lives
                continue
            shutil.rmtree(staging, ignore_errors=True)


def _exchange(staging: Path) -> None:
    """Safe to repeat from any point."""
    folder, new, old, emptied = (
        staging.parent,
        staging / "new",
        staging / "old",
        staging / "emptied",
    )
    keystone, *others = json.loads((staging / _LEAVING).read_text())
    if not emptied.exists():
        old.mkdir(exist_ok=True)
        for name in (Path(name).name for name in (keystone, *others)):
            if name not in ("", "..") and os.path.lexists(folder / name):
                (folder / name).rename(old / name)
        old.rename(emptied)
    for entry in sorted(new.iterdir(), key=lambda entry: entry.name == keystone):
        entry.rename(folder / entry.name)
    (staging / _LEAVING).unlink()


def _flush(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file() and path.name != _LOCK:
            with path.open("rb+") as file:
                os.fsync(file.fileno())
