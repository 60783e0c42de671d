"""Fetching files from the Hugging Face hub, or from its cache."""

import contextlib
import glob
import http.client
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects

from jaxshard.formats.progress import ProgressBar
from jaxshard.paths import local_path

HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")
_DOWNLOADS_AT_ONCE = 8


def could_be_repository(source: str) -> bool:
    try:
        huggingface_hub.utils.validate_repo_id(source)
    except errors.HFValidationError:
        return False
    return True


def download(
    repository: str,
    needed: list[str],
    wanted: list[str],
    subfolder: str | None = None,
    **options: Any,
) -> Path:
    """The folder that then holds the matching files, or at least those that are `needed`.

    Those come in their order, so a cache that has the last has the others too.
    """
    if options.get("cache_dir") is not None:
        options["cache_dir"] = local_path(options["cache_dir"])
    found, trouble = dict[str, Path](), None
    try:
        listed = _listed(repository, options)
    except OSError as error:
        listed, trouble = [], error
    for pattern in _inside(subfolder, needed):
        found |= _fetched(repository, listed, [pattern], options)
    try:
        found |= _fetched(repository, listed, _inside(subfolder, wanted), options)
    except (ConnectionError, FileNotFoundError) as error:
        trouble = error
    root = next((path.parents[name.count("/")] for name, path in found.items()), None)
    if root is None:  # the cache may serve
        with _explained(repository, options):
            patterns = _inside(subfolder, needed)
            root = Path(
                huggingface_hub.snapshot_download(
                    repository, allow_patterns=patterns, tqdm_class=ProgressBar, **options
                )
            )
    if (answer := _answer_in(trouble)) or (trouble and listed):
        warnings.warn(
            f"The hub answered {answer or 'nothing'} for {repository!r}, so this uses what is "
            "cached. Tokenizer or generation files may be missing.",
            stacklevel=2,
        )
    return root / (subfolder or "")


def fetch(
    repository: str, patterns: list[str], subfolder: str | None = None, **options: Any
) -> None:
    """Caches the matching files, or raises."""
    _fetched(repository, _listed(repository, options), _inside(subfolder, patterns), options)


def _listed(repository: str, options: dict[str, Any]) -> list[str]:
    with _explained(repository, options):
        if options.get("local_files_only"):
            raise errors.LocalEntryNotFoundError("local_files_only is set")
        access: Any = {key: options.get(key) for key in ("revision", "token")}
        files = huggingface_hub.HfApi().model_info(repository, **access).siblings or ()
    return [file.rfilename for file in files]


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
