"""What the readers of other layouts share."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxshard.core.fields import Json
from jaxshard.core.tensors import Tensor


class Foreign(NamedTuple):
    """A checkpoint as another library wrote it."""

    parts: list[dict[str, Tensor]]  # one for each tensor rank
    files: list[Path]  # the file of each part
    config: dict[str, Any]  # the content of any config.json beside them
    overrides: Mapping[str, Any]

    def config_of(self, model_type: str) -> dict[str, Any]:
        """The config.json, if it is one of transformers for this type."""
        return self.config if self.config.get("model_type") == model_type else {}


class Translated(NamedTuple):
    """The same checkpoint as transformers would have written it."""

    config: dict[str, Json]
    tensors: dict[str, Tensor]
    files: dict[str, bytes]


def renamed(name: str, rules: Mapping[str, str]) -> str:
    """Applies each regular expression in turn. A name left unchanged is reported at loading."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def count_numbered(names: Iterable[str], pattern: str) -> int:
    """Counts the layers, as the different numbers that the pattern's group matches."""
    return len({match[1] for name in names if (match := re.match(pattern, name))})
