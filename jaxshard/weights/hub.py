"""Fetching files from the Hugging Face hub, or from its cache."""

from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from jaxshard.weights.progress import ProgressBar

HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")


def could_be_repository(source: str) -> bool:
    try:
        huggingface_hub.utils.validate_repo_id(source)
    except errors.HFValidationError:
        return False
    return True


def download(
    repository: str, patterns: list[str], subfolder: str | None = None, **options: Any
) -> Path:
    """The folder that then holds the matching files or, offline, those that were cached."""
    patterns = [Path(subfolder or "", pattern).as_posix() for pattern in patterns]
    unknown = f"{repository!r} is no local folder, and could not be fetched from the hub"
    try:
        snapshot = huggingface_hub.snapshot_download(
            repository, allow_patterns=patterns, tqdm_class=ProgressBar, **options
        )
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
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        if (cached := _cached_folder(repository, patterns, options)) is not None:
            return cached
        raise FileNotFoundError(
            f"{unknown}: it is not in the cache, and the hub is out of reach or refuses. Check the "
            "name, the network and HF_HUB_OFFLINE, or give a folder."
        ) from error
    return Path(snapshot, subfolder or "")


def _cached_folder(repository: str, names: list[str], options: dict[str, Any]) -> Path | None:
    """The hub client refuses a cache that lacks any match, even a tokenizer that nobody needs."""
    where = {key: options.get(key) for key in ("cache_dir", "revision")}
    found = (huggingface_hub.try_to_load_from_cache(repository, name, **where) for name in names)
    return next((Path(path).parent for path in found if isinstance(path, str)), None)
