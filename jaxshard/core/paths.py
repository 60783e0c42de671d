"""Telling a local path from a URL."""

import os
import re
from pathlib import Path

# `Path` turns "gs://" into "gs:/", so one slash is enough after a well-known scheme.
_URL = re.compile(r"([a-z][\w+.-]+)://|(gs|gcs|s3a?|hf|https?|az|abfss?|hdfs|file):/", re.I)


def as_url(location: str | os.PathLike) -> str | None:
    """Returns the URL that `location` names, or None if it is a local path."""
    text = os.fsdecode(location)
    found = _URL.match(text)
    return found and f"{(found[1] or found[2]).lower()}://{text[found.end() :]}"


def local_path(location: str | os.PathLike) -> Path:
    """Returns the path with `~` expanded. Refuses a URL, which `Path` would take for a folder."""
    if url := as_url(location):
        raise ValueError(
            f"{url!r} is a URL, and this takes a local path. Use a local folder and copy it, or "
            "mount the storage."
        )
    return Path(os.path.expanduser(location))
