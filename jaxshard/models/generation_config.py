"""How a model holds transformers' `GenerationConfig`, and keeps it in step with its config."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

from jaxshard.core.annotations import Config, GenerationConfig

# A model's config has these too, but means its ordinary calls by them.
_OF_CALLS = ("use_cache", "output_attentions", "output_hidden_states", "transformers_version")


@functools.cache
def setting_names() -> frozenset[str]:
    """Every setting that transformers' `generate` knows."""
    return frozenset(name for name in vars(new_config({})) if not name.startswith("_"))


def new_config(settings: Mapping[str, Any]) -> GenerationConfig:
    """A `GenerationConfig`, unchecked so that a bad setting stops only `generate`."""
    import transformers  # slow to import

    config = transformers.GenerationConfig()
    vars(config).update(copy.deepcopy(dict(settings)))
    return config


def settings_of(config: GenerationConfig) -> dict[str, Any]:
    """What a `GenerationConfig` has set, in plain Python values."""
    import transformers

    if not isinstance(config, transformers.GenerationConfig):
        raise TypeError(
            f"generation_config is a {type(config).__name__}. Give a "
            "transformers.GenerationConfig, such as GenerationConfig(max_new_tokens=64)."
        )
    fields = ((name, value) for name, value in vars(config).items() if value is not None)
    return {name: plain(value) for name, value in fields if not name.startswith("_")}


def settings_among(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a model config's fields that are about generating."""
    return {name: plain(fields[name]) for name in setting_names() & fields.keys() - {*_OF_CALLS}}


def plain(value: Any) -> Any:
    """Lists and Python numbers in place of arrays, tuples, sets and ranges."""
    if isinstance(value, list | tuple | set | range):
        return [plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


@dataclasses.dataclass(eq=False)
class GenerationSettings:
    """A model's `GenerationConfig`, as a static part of its pytree.

    It compares by content, because jit returns the static parts that it first compiled for.
    """

    config: GenerationConfig
    seen: list[dict[str, Any]]  # the settings in the model's configs when they were last read

    @classmethod
    def of(cls, *parts: Config) -> Self:
        """From a model's configs. The later override the earlier."""
        seen = [settings_among(vars(part)) for part in parts]
        settings = {name: v for each in seen for name, v in each.items() if v is not None}
        return cls(new_config(settings), seen)

    def take_changes(self, *parts: Config) -> dict[str, Any]:
        """The settings that have been assigned to the model's configs since the last call."""
        before, self.seen = self.seen, [settings_among(vars(part)) for part in parts]
        pairs = zip(before, self.seen, strict=False)
        return {
            name: plain(v) for old, new in pairs for name, v in new.items() if v != old.get(name)
        }

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, GenerationSettings):
            return NotImplemented
        return settings_of(self.config) == settings_of(other.config)
