"""Generation options: transformers' names, over the checkpoint's defaults."""

import dataclasses
import json
import warnings
from typing import Any

import numpy as np

from jaxshard.models.base import PretrainedModel

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
# Options that change nothing here, whatever their value.
_HARMLESS = (
    "_from_model_config",
    "transformers_version",
    "bos_token_id",
    "use_cache",
    "cache_implementation",
)
# Options that are missing here are off at None, False or 0, but these at 1.
_OFF_AT_ONE = ("typical_p", "encoder_repetition_penalty", "num_beam_groups", "guidance_scale")
_DEFAULT_NEW_TOKENS = 20


@dataclasses.dataclass(frozen=True)
class Options:
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int | None = 50
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float = 1.0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    num_return_sequences: int = 1
    eos_token_id: Any = None
    pad_token_id: int | None = None
    decoder_start_token_id: int | None = None
    return_dict_in_generate: bool = False

    @classmethod
    def of(cls, model: PretrainedModel, given: dict[str, Any]) -> "Options":
        """`given` over generation_config.json, over the config's tokens, over the defaults."""
        config = getattr(model, "language_model", model).config
        tokens = {name: getattr(config, name, None) for name in ("eos_token_id", "pad_token_id")}
        stored = json.loads(model.origin.files.get("generation_config.json", "{}"))
        merged = (
            tokens | {name: value for name, value in stored.items() if value is not None} | given
        )
        known = {field.name: field.default for field in dataclasses.fields(cls)}
        for name, value in merged.items():
            ignorable = name in known or name in _HARMLESS
            if ignorable or (_is_off(name, value) and (name in stored or _in_transformers(name))):
                continue
            if name in given:
                raise ValueError(f"generate does not support {name}. It has {', '.join(known)}.")
            raise ValueError(
                f"The checkpoint's generation_config.json sets {name}={value!r}, which generate "
                f"does not support. Pass {name}=None to go without it."
            )
        if given.get("max_length") is not None and "max_new_tokens" not in given:
            merged["max_new_tokens"] = None
        # None switches an option off, which for top_k is not its default.
        chosen: Any = {
            n: v for n, v in merged.items() if n in known and (v is not None or n == "top_k")
        }
        options = cls(**chosen)
        unused = [name for name in _SAMPLING if given.get(name) not in (None, 0, known[name])]
        if unused and not options.do_sample:
            warnings.warn(
                f"{', '.join(unused)} has no effect without do_sample=True.", stacklevel=3
            )
        # A tiny model's config often keeps its family's end token, which it then never produces.
        options._check(config.vocab_size if "eos_token_id" in given else 2**31)
        return options

    @property
    def end_tokens(self) -> tuple[int, ...]:
        return () if self.eos_token_id is None else tuple(np.ravel(self.eos_token_id).tolist())

    @property
    def filler(self) -> int:
        """What follows the end of a row."""
        return (*self.end_tokens, 0)[0] if self.pad_token_id is None else self.pad_token_id

    def new_tokens(self, prompt_length: int) -> tuple[int, int]:
        """The fewest and the most."""
        most = self.max_new_tokens
        if most is None:
            most = (
                _DEFAULT_NEW_TOKENS if self.max_length is None else self.max_length - prompt_length
            )
            if most < 1:
                raise ValueError(
                    f"The prompt has {prompt_length} tokens, which leaves no room under max_length="
                    f"{self.max_length}. Pass max_new_tokens."
                )
        fewest = (
            self.min_length - prompt_length if self.min_new_tokens is None else self.min_new_tokens
        )
        return max(fewest, 0), most

    def _check(self, vocab_size: int) -> None:
        def whole(value: Any, least: int, limit: int = 2**31) -> bool:
            return value is None or (
                isinstance(value, int | np.integer) and least <= int(value) < limit
            )

        rules = {
            "max_new_tokens": (whole(self.max_new_tokens, 1), "a whole number from 1"),
            "min_new_tokens": (whole(self.min_new_tokens, 0), "a whole number from 0"),
            "num_beams": (whole(self.num_beams, 1), "a whole number from 1"),
            "num_return_sequences": (whole(self.num_return_sequences, 1), "a whole number from 1"),
            "top_k": (whole(self.top_k, 0), "a whole number, or 0 for no limit"),
            "top_p": (0 <= (self.top_p or 0) <= 1, "from 0 to 1"),
            "min_p": (0 <= (self.min_p or 0) <= 1, "from 0 to 1"),
            "temperature": (
                self.temperature > 0 or not self.do_sample,
                "above 0; do_sample=False is greedy",
            ),
            "repetition_penalty": (self.repetition_penalty > 0, "above 0"),
            "early_stopping": (
                self.early_stopping in (True, False, "never"),
                "True, False or 'never'",
            ),
            "eos_token_id": (
                all(whole(t, 0, vocab_size) for t in self.end_tokens),
                f"ids from 0 to {vocab_size - 1}",
            ),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise ValueError(f"{name}={getattr(self, name)!r} must be {wanted}.")
        if self.do_sample and self.num_beams > 1:
            raise ValueError(
                "Beam search does not sample here. Pass do_sample=False, or num_beams=1."
            )
        if not self.do_sample and self.num_return_sequences > self.num_beams:
            raise ValueError(
                f"num_return_sequences={self.num_return_sequences} needs do_sample=True, or at "
                f"least as many beams; num_beams is {self.num_beams}."
            )


def _is_off(name: str, value: Any) -> bool:
    if value is None or name.endswith("_token_id"):
        return value is None
    return isinstance(value, int | float) and value == (name in _OFF_AT_ONE)


def _in_transformers(name: str) -> bool:
    from transformers import GenerationConfig  # slow to import

    return hasattr(GenerationConfig(), name)
