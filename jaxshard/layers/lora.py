"""Moved to `jaxshard/lora/layers.py`. Delete this once checkpointing/settings.py imports that."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxshard.lora.layers import Adapter, TokenRows  # noqa: F401
else:

    def __getattr__(name: str) -> object:
        return getattr(importlib.import_module("jaxshard.lora.layers"), name)
