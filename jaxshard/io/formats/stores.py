"""Opens folders and buckets as TensorStore key-value stores, and translates its errors."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from jaxshard.core.errors import DamagedError
from jaxshard.core.text import printable

if TYPE_CHECKING:
    from tensorstore import KvStore

Location = Path | str  # a string is a URL

# TensorStore reports damaged data under many codes, so this lists the errors that are not damage.
_TRANSIENT = re.compile(
    r"^(UNAVAILABLE|DEADLINE|PERMISSION|UNAUTHENTICATED|RESOURCE|ABORTED|CANCELLED)"
    r"|\[curl_code=|\[http_response_code='(?!404|416)"
)
_SYSTEM_ERROR = re.compile(r"\[os_error_code='(\d+)'")
# It refuses bytes that are not UTF-8 and its own suffix for locks, and takes `\` for `/`.
_UNUSABLE = re.compile(r"[\ud800-\udfff]|\.__lock(?=/|$)" + r"|\\" * (os.sep == "/"))


def open_store(location: Location) -> "KvStore":
    """Opens a local folder, or a `gs://` or `s3://` URL. Neither has to exist yet."""
    import tensorstore  # slow to import

    if isinstance(location, str):
        return tensorstore.KvStore.open(_bucket_spec(location)).result()
    path = str(location.resolve())
    if found := _UNUSABLE.search(path):
        raise ValueError(
            f"{path!r} has {found[0]!r} in it, which TensorStore cannot take. Rename the folder."
        )
    # Each file has one writer, and some file systems have no locks.
    spec = {"driver": "file", "path": f"{path}/", "file_io_locking": {"mode": "none"}}
    return tensorstore.KvStore.open(spec).result()


def _bucket_spec(url: str) -> dict[str, str]:
    """Does not percent-decode the path, as TensorStore would: the clouds' own tools do not."""
    scheme, _, bucket, *path = url.split("/")
    spec = {"driver": "gcs", "bucket": bucket, "path": "".join(f"{part}/" for part in path)}
    if scheme == "gs:":
        return spec
    endpoint = os.environ.get("AWS_ENDPOINT_URL")
    return spec | {"driver": "s3"} | ({"endpoint": endpoint} if endpoint else {})


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Turns a failed read into `DamagedError`, or into `OSError` if a retry could succeed."""
    try:
        yield
    except ValueError as error:
        cause = cause_of(error)
        if _errno_of(error) in (None, errno.ENOENT) and not _TRANSIENT.search(str(error)):
            raise DamagedError(f"{what} is damaged ({cause}).") from None
        raise OSError(f"Cannot read {what} ({cause}). Mend that, and try again.") from None


@contextlib.contextmanager
def writing(where: Location) -> Iterator[None]:
    """Turns a failed write, the system's or TensorStore's, into an `OSError` with advice."""
    try:
        yield
    except (OSError, ValueError) as error:
        if not (getattr(error, "errno", None) or re.match(r"[A-Z_]+: ", str(error))):
            raise  # jaxshard raised it, with advice of its own
        is_full = _errno_of(error) in (errno.ENOSPC, errno.EDQUOT)
        raise OSError(
            f"Could not write in {where} ({cause_of(error)}). What was there is whole. "
            f"{'Free some space' if is_full else 'Mend that'}, and try again."
        ) from None


def cause_of(error: Exception) -> str:
    """Returns the readable part of one of TensorStore's very long messages."""
    if number := _errno_of(error):
        return os.strerror(number)
    text = re.split(r" \[(?:source locations|\w+=')", str(error))[0]
    return printable(text.rpartition('": ')[2][:300])  # after the last file that it names


def _errno_of(error: Exception) -> int | None:
    system = _SYSTEM_ERROR.search(str(error))
    return int(system[1]) if system else getattr(error, "errno", None)
