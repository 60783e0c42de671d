"""Folders and buckets as TensorStore sees them, and its errors in plain words."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxshard.core.errors import DamagedError
from jaxshard.core.paths import for_libraries
from jaxshard.core.text import printable

Location = Path | str  # a string is a URL

# Its decoders report damage under many codes, so this lists what is not damage.
_MAY_PASS = re.compile(
    r"^(UNAVAILABLE|DEADLINE|PERMISSION|UNAUTHENTICATED|RESOURCE|ABORTED|CANCELLED)"
    r"|\[curl_code=|\[http_response_code='(?!404|416)"
)
_SYSTEM_ERROR = re.compile(r"\[os_error_code='(\d+)'")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def open_store(location: Location) -> Any:
    import tensorstore  # slow to import

    if isinstance(location, str):
        return tensorstore.KvStore.open(_bucket(location)).result()
    path = for_libraries(location.resolve())
    # Each file has one writer, and some file systems have no locks.
    spec = {"driver": "file", "path": f"{path}/", "file_io_locking": {"mode": "none"}}
    return tensorstore.KvStore.open(spec).result()


def _bucket(url: str) -> dict[str, str]:
    """The path is taken as it stands, as the clouds' own tools take it."""
    scheme, _, bucket, *path = url.split("/")
    spec = {"driver": "gcs", "bucket": bucket, "path": "".join(f"{part}/" for part in path)}
    if scheme == "gs:":
        return spec
    endpoint = os.environ.get("AWS_ENDPOINT_URL")
    return spec | {"driver": "s3"} | ({"endpoint": endpoint} if endpoint else {})


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Tells damage from a failure that may pass, such as a permission or the network."""
    try:
        yield
    except ValueError as error:
        number, cause = _number_of(error), cause_of(error)
        if number in (None, errno.ENOENT) and not _MAY_PASS.search(str(error)):
            raise DamagedError(f"{what} is damaged ({cause}).") from None
        raise OSError(f"Cannot read {what} ({cause}). Mend that, and try again.") from None


@contextlib.contextmanager
def writing(where: Any) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        if not (getattr(error, "errno", None) or re.match(r"[A-Z_]+: ", str(error))):
            raise  # it is one of ours
        number, cause = _number_of(error), cause_of(error)
        cure = "Free some space" if number in _NO_ROOM else "Mend that"
        raise OSError(
            f"Could not write in {where} ({cause}). What was there is whole. {cure}, and try again."
        ) from None


def cause_of(error: Exception) -> str:
    """The readable part of one of TensorStore's very long messages."""
    if number := _number_of(error):
        return os.strerror(number)
    text = re.split(r" \[(?:source locations|\w+=')", str(error))[0]
    return printable(text.rpartition('": ')[2][:300])  # after the last file that it names


def _number_of(error: Exception) -> int | None:
    system = _SYSTEM_ERROR.search(str(error))
    return int(system[1]) if system else getattr(error, "errno", None)
