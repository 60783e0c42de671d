"""Refusing config fields that a family cannot follow."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxshard.core.annotations import Config
from jaxshard.layers.mlp import ACTIVATIONS


@contextlib.contextmanager
def naming_fields(config: Config) -> Iterator[None]:
    """Adds to a layer's refusal the config's fields behind it, whose names no layer knows."""
    try:
        yield
    except ValueError as error:
        fields = [f"{name} = {value!r}" for name, value in _unusable(config.to_dict(), str(error))]
        if not fields:
            raise
        raise ValueError(f"The config has {' and '.join(fields)}. {error}") from None


def _unusable(fields: Mapping[str, Any], message: str) -> Iterator[tuple[str, Any]]:
    """The fields with a value that the shared layers refuse, and that the message quotes."""
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}.{inner}", v) for inner, v in _unusable(value, message))
        elif repr(value) not in message:
            continue
        elif isinstance(value, str):
            if re.search(r"(^|_)act(ivation)?(_|$)", name) and value not in ACTIVATIONS:
                yield name, value
        elif type(value) in (int, float):
            is_count = re.search(r"^n(um)?_.*(layers?|per_tok)$", name)
            if ("drop" in name and not 0 <= value < 1) or (is_count and value < 1):
                yield name, value


def refuse_is_causal(config: Config, *values: bool | None) -> None:
    """For a model with an encoder, where transformers' answer depends on its attention back end."""
    if hasattr(config, "is_causal") and config.is_causal in values:
        raise ValueError(
            f"{type(config).__name__} has is_causal={config.is_causal}, but in this model each "
            "stack's direction is fixed. Remove is_causal from config.json."
        )
