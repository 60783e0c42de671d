"""Paths as users give them: URLs, and names that libraries misread."""

import functools
import os
import re
import tempfile
from pathlib import Path

# `Path` turns "gs://" into "gs:/", so one slash is enough after a well-known scheme.
_URL = re.compile(r"([a-z][\w+.-]+)://|(gs|gcs|s3a?|hf|https?|az|abfss?|hdfs|file):/", re.I)
# PyTorch and TensorStore refuse bytes that are not UTF-8. The latter also takes `\` for `/`, and
# keeps a suffix for its locks.
_MISREAD = re.compile(r"[\ud800-\udfff]|\.__lock" + r"|\\" * (os.sep == "/"))


def as_url(location: str | os.PathLike) -> str | None:
    """The URL that was meant, or None for a local path."""
    text = os.fsdecode(location)
    found = _URL.match(text)
    return found and f"{(found[1] or found[2]).lower()}://{text[found.end() :]}"


def local_path(location: str | os.PathLike) -> Path:
    if url := as_url(location):
        raise ValueError(
            f"{url!r} is a URL, and this takes a local path. Use a local folder and copy it, or "
            "mount the storage."
        )
    return Path(os.path.expanduser(location))


def for_libraries(path: Path) -> Path:
    """The path or, if a library would misread it, a link to it with a plain name."""
    return Path(_link_to(path.absolute()).name, "link") if _MISREAD.search(str(path)) else path


@functools.cache  # which keeps the folder until the program ends
def _link_to(path: Path) -> tempfile.TemporaryDirectory:
    folder = tempfile.TemporaryDirectory(prefix="jaxshard-")
    Path(folder.name, "link").symlink_to(path)
    return folder
