"""How a model's weights were read from a checkpoint, so that they can be read alike again."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Provenance:
    """A checkpoint, and those options of `from_pretrained` that decide which model it gives."""

    name: str | None = None  # a hub id or an absolute path; None for weights that came from no file
    revision: str | None = None  # the hub's commit
    subfolder: str | None = None
    cache_dir: str | None = None
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)  # in JSON's types
    ignore_tensors: tuple[str, ...] = ()
    quantize: str | None = None
    rounded_to: str | None = None  # a type narrower than the stored one
    # Files that the hub may have for it, and that were not in the cache while it was out of reach.
    unfetched: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    # Where the model or a clone has been saved since. Only a hint, so jit need not tell it apart.
    exports: list[str] = dataclasses.field(default_factory=list, compare=False)
