"""What the readers of other layouts share."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxshard.io.formats.tensors import Tensor


class Foreign(NamedTuple):
    parts: list[dict[str, Tensor]]  # one for each tensor rank
    files: list[Path]  # that those came from
    config: dict[str, Any]  # of any config.json beside them
    overrides: Mapping[str, Any]

    def config_of(self, model_type: str) -> dict[str, Any]:
        """The config.json, if it is one of transformers for this type."""
        return self.config if self.config.get("model_type") == model_type else {}


class Translated(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    files: dict[str, bytes]


def renamed(name: str, rules: Mapping[str, str]) -> str:
    """Applies each substitution in turn. A name that none fits is reported when it fits nothing."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def count_numbered(names: Iterable[str], pattern: str) -> int:
    """How many different numbers stand at the pattern's group."""
    return len({match[1] for name in names if (match := re.match(pattern, name))})


def derived(change: Callable[..., np.ndarray], *sources: Tensor) -> Tensor:
    """A tensor that is computed from whole other ones when it is read."""
    # Arrays of items with no bytes give the shape for free.
    shape = change(*(np.empty(source.shape, []) for source in sources)).shape
    return Tensor(
        shape, sources[0].dtype, lambda region: change(*(s.read() for s in sources))[region]
    )
