"""Fetching files from the Hugging Face hub, or from its cache."""

import contextlib
import glob
import http.client
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects

from jaxshard.core.paths import local_path
from jaxshard.io.formats.progress import ProgressBar

HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")
_DOWNLOADS_AT_ONCE = 8
_KNOWN_TO_BE_ABSENT = ".no_exist"  # the cache's folder of empty files for these


def could_be_repository(source: str) -> bool:
    try:
        huggingface_hub.utils.validate_repo_id(source)
    except errors.HFValidationError:
        return False
    return True


class Snapshot(NamedTuple):
    """A repository's small files, in the cache."""

    folder: Path
    commit: str
    unfetched: tuple[str, ...]  # those that it may have, though the cache does not


def download(
    repository: str,
    needed: list[str],
    wanted: list[str],
    watched: tuple[str, ...],
    subfolder: str | None = None,
    **options: Any,
) -> Snapshot:
    """Fetches the matching files from one commit. With the hub out of reach, the cache serves.

    The `needed` ones come in their order, so a cache that has the last has the others too. Of the
    `watched` names, the cache also learns which the repository lacks.
    """
    if options.get("cache_dir") is not None:
        options["cache_dir"] = local_path(options["cache_dir"])
    try:
        commit, listed = _listed(repository, options)
    except OSError:
        commit, listed = None, None
    found, pinned = dict[str, Path](), options | {"revision": commit}
    for patterns in (wanted, *([pattern] for pattern in needed)) if listed else ():
        found |= _fetched(repository, listed or [], _inside(subfolder, patterns), pinned)
    if found:
        name, path = found.popitem()
        root = path.parents[name.count("/")]
        with contextlib.suppress(OSError):  # only so does the cache learn the branch's commit
            _fetched(repository, [name], ["*"], options)
    else:
        with _explained(repository, options):
            patterns = _inside(subfolder, needed)
            root = Path(
                huggingface_hub.snapshot_download(
                    repository, allow_patterns=patterns, tqdm_class=ProgressBar, **options
                )
            )
    folder = root / (subfolder or "")
    absent = root.parents[1] / _KNOWN_TO_BE_ABSENT / root.name / (subfolder or "")
    unknown = [n for n in watched if not ((folder / n).exists() or (absent / n).exists())]
    for name in unknown if listed is not None else ():
        with contextlib.suppress(OSError):  # a shared cache may be read-only
            absent.mkdir(parents=True, exist_ok=True)
            (absent / name).touch()
    return Snapshot(folder, root.name, () if listed is not None else tuple(unknown))


def fetch(
    repository: str, patterns: list[str], subfolder: str | None = None, **options: Any
) -> None:
    """Caches the matching files, or raises."""
    _fetched(repository, _listed(repository, options)[1], _inside(subfolder, patterns), options)


def _listed(repository: str, options: dict[str, Any]) -> tuple[str | None, list[str]]:
    """The revision's commit, and its files."""
    with _explained(repository, options):
        if options.get("local_files_only"):
            raise errors.LocalEntryNotFoundError("local_files_only is set")
        access: Any = {key: options.get(key) for key in ("revision", "token")}
        about = huggingface_hub.HfApi().model_info(repository, **access)
    return about.sha or access["revision"], [file.rfilename for file in about.siblings or ()]


def _fetched(
    repository: str, listed: list[str], patterns: list[str], options: dict[str, Any]
) -> dict[str, Path]:
    """File by file: `snapshot_download` may keep quiet about a failure."""

    def fetch_one(name: str) -> Path:
        return Path(
            huggingface_hub.hf_hub_download(repository, name, tqdm_class=ProgressBar, **options)
        )

    names = list(filter_repo_objects(listed, allow_patterns=patterns))
    with _explained(repository, options), ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        return dict(zip(names, pool.map(fetch_one, names), strict=True))


def _inside(subfolder: str | None, patterns: list[str]) -> list[str]:
    return [Path(glob.escape(subfolder or ""), pattern).as_posix() for pattern in patterns]


@contextlib.contextmanager
def _explained(repository: str, options: dict[str, Any]) -> Iterator[None]:
    unknown = f"{repository!r} is no local folder, and could not be fetched from the hub"
    try:
        yield
    except errors.GatedRepoError:
        raise PermissionError(
            f"{repository!r} is gated. Accept its terms on the hub, then run: hf auth login"
        ) from None
    except errors.RepositoryNotFoundError:
        raise FileNotFoundError(
            f"{unknown}, which has no such model. Check its spelling; for a private model run: "
            "hf auth login"
        ) from None
    except errors.RevisionNotFoundError:
        raise FileNotFoundError(
            f"{repository!r} has no revision {options.get('revision')!r}. Name a branch, tag or "
            "commit that it has."
        ) from None
    except Exception as error:
        if answer := _answer_in(error):
            cure = "Check your token and any proxy"
            if answer.startswith(("429", "5")):
                cure = "Try again later" + ", or run: hf auth login" * answer.startswith("429")
            raise ConnectionError(
                f"The hub answered {answer} for {repository!r}. {cure}."
            ) from error
        # The client's HTTP library has changed its name between versions.
        is_network = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
        if is_network or isinstance(error, errors.LocalEntryNotFoundError | ConnectionError):
            raise FileNotFoundError(
                f"{unknown}: what it needs is not in the cache, and the hub is out of reach "
                f"({str(error.__cause__ or error)[:200]!r}). Check the name, the network and "
                "HF_HUB_OFFLINE, or give a folder."
            ) from error
        raise


def _answer_in(error: BaseException | None) -> str | None:
    """The HTTP status behind an error, in our words and not the server's."""
    if error is None:
        return None
    if (status := getattr(getattr(error, "response", None), "status_code", None)) is None:
        return _answer_in(error.__cause__)
    return f"{status} ({http.client.responses.get(status, 'an error')})"
