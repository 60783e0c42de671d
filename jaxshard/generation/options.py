"""Generation options: transformers' names, over the model's `generation_config`."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from jaxshard.core.annotations import GenerationConfig
from jaxshard.models.base import PretrainedModel
from jaxshard.models.generation_config import plain, setting_names, settings_of

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
# Options that change no token here, whatever their value.
_HARMLESS = frozenset(
    """_from_model_config transformers_version bos_token_id use_cache cache_implementation
    cache_config max_cache_len compile_config disable_compile continuous_batching_config low_memory
    prefill_chunk_size remove_invalid_values diversity_penalty prompt_lookup_num_tokens
    max_matching_ngram_size is_assistant num_assistant_tokens num_assistant_tokens_schedule
    assistant_confidence_threshold assistant_lookbehind target_lookbehind""".split()  # noqa: SIM905
)
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_scores", "output_logits")
_OTHER_SAMPLING = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")
# An unsupported option is off at None, False or 0, but these are off at 1.
_OFF_AT_ONE = ("typical_p", "encoder_repetition_penalty", "num_beam_groups", "guidance_scale")
_DEFAULT_NEW_TOKENS = 20
_Rule = Callable[[Any], bool]  # of whatever value a user has set


@dataclasses.dataclass(frozen=True)
class Options:
    """The options that `generate` supports, with transformers' defaults."""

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
    no_repeat_ngram_size: int = 0
    bad_words_ids: list[list[int]] | None = None
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    stop_strings: str | list[str] | None = None
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    num_return_sequences: int = 1
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    decoder_start_token_id: int | None = None
    return_dict_in_generate: bool = False

    @classmethod
    def of(
        cls,
        model: PretrainedModel,
        given: Mapping[str, object],
        generation_config: GenerationConfig | None = None,
    ) -> "Options":
        """Merges and checks the options. `given` wins, then `generation_config`, then the model."""
        of_model = settings_of(model.generation_config)
        passed = {} if generation_config is None else settings_of(generation_config)
        given = {name: plain(value) for name, value in given.items()}
        # As in transformers, a config may carry names of its own, but a call may not.
        merged = {n: v for n, v in (of_model | passed).items() if n in setting_names()} | given
        if given.get("max_length") is not None and "max_new_tokens" not in given:
            merged["max_new_tokens"] = None
        known = {field.name: field.default for field in dataclasses.fields(cls)}
        # None switches an option off, which for top_k is not its default.
        chosen = {n: v for n, v in merged.items() if n in known and (v is not None or n == "top_k")}
        options = cls(**chosen)
        # A tiny model's config often keeps its family's end token, which it then never produces.
        vocab_size = model.text_part().config.vocab_size
        options._check(vocab_size, vocab_size if "eos_token_id" in given else 2**31)
        for name, value in merged.items():
            if name in known or options._can_ignore(name, value, name in given):
                continue
            if name in given:
                raise ValueError(f"generate does not support {name}. It has {', '.join(known)}.")
            raise ValueError(
                f"{'' if name in passed else 'model.'}generation_config sets {name}={value!r}, "
                f"which generate does not support. Pass {name}=None to go without it."
            )
        unused = [name for name in _SAMPLING if given.get(name) not in (None, 0, known[name])]
        if unused and not options.do_sample and "do_sample" not in passed | given:
            raise ValueError(
                f"{', '.join(unused)} has no effect unless the model samples, and by its settings "
                "it does not. Pass do_sample=True to sample, or do_sample=False not to."
            )
        return options

    @property
    def end_tokens(self) -> tuple[int, ...]:
        return tuple(listed(self.eos_token_id))

    @property
    def pad_token(self) -> int:
        """What fills a row after its end: `pad_token_id`, or else an end token, or else 0."""
        return (*self.end_tokens, 0)[0] if self.pad_token_id is None else self.pad_token_id

    @property
    def rows_per_prompt(self) -> int:
        return max(self.num_beams, self.num_return_sequences)

    def new_token_limits(self, prompt_length: int) -> tuple[int, int]:
        """The fewest and the most new tokens. `min_length` and `max_length` count the prompt."""
        fewest, most = self.min_new_tokens, self.max_new_tokens
        if fewest is None:
            fewest = self.min_length - prompt_length
        if most is None and self.max_length is not None:
            most = self.max_length - prompt_length
            if most < 1:
                raise ValueError(
                    f"The prompt has {prompt_length} tokens, which leaves no room under max_length="
                    f"{self.max_length}. Pass max_new_tokens."
                )
        return max(fewest, 0), _DEFAULT_NEW_TOKENS if most is None else most

    def _can_ignore(self, name: str, value: object, in_call: bool) -> bool:
        """Whether transformers would answer the same without this unsupported option."""
        if name in _HARMLESS:
            return True
        if name not in setting_names():
            return False
        if value is None or name.endswith("_token_id"):
            return value is None
        if value in ([], {}) or (isinstance(value, int | float) and value == (name in _OFF_AT_ONE)):
            return True
        if name in _EXTRA_OUTPUTS:
            return not (self.return_dict_in_generate or in_call)
        if name in _OTHER_SAMPLING:
            return not (self.do_sample or in_call)
        if name == "penalty_alpha":  # contrastive search, which replaces only greedy decoding
            return self.do_sample or self.num_beams > 1
        return name == "renormalize_logits" and self.num_beams == 1

    def _check(self, vocab_size: int, end_limit: int) -> None:
        def integer(least: int, limit: int = 2**31) -> _Rule:
            return lambda value: type(value) is int and least <= value < limit

        def number(holds: Callable[[float], bool], matters: bool = True) -> _Rule:
            return lambda value: type(value) in (int, float) and (holds(value) or not matters)

        def list_of(holds: _Rule) -> _Rule:
            return lambda values: isinstance(values, list) and all(map(holds, values))

        sampling, any_id, ids = self.do_sample, integer(-(2**31)), f"ids from 0 to {vocab_size - 1}"
        flag = (lambda value: value in (True, False), "True or False")
        count = (integer(1), "a whole number from 1, and below 2**31")
        size = (integer(0), "a whole number from 0, and below 2**31")
        share = (number(lambda value: 0 <= value <= 1, sampling), "a number from 0 to 1")
        rules: dict[str, tuple[_Rule, str]] = {
            **dict.fromkeys(("do_sample", "return_dict_in_generate"), flag),
            **dict.fromkeys(("max_new_tokens", "num_beams", "num_return_sequences"), count),
            **dict.fromkeys(("min_new_tokens", "no_repeat_ngram_size"), size),
            **dict.fromkeys(("max_length", "min_length", "pad_token_id"), (any_id, "an integer")),
            **dict.fromkeys(("top_p", "min_p"), share),
            "top_k": (integer(0) if sampling else any_id, "a whole number, or 0 for no limit"),
            "temperature": (
                number(lambda value: value > 0, sampling),
                "a number above 0; do_sample=False is greedy",
            ),
            "repetition_penalty": (number(lambda value: value > 0), "a number above 0"),
            "length_penalty": (number(math.isfinite), "a number"),
            "early_stopping": (lambda v: v in (True, False, "never"), "True, False or 'never'"),
            "eos_token_id": (lambda v: list_of(integer(0, end_limit))(listed(v)), ids),
            "decoder_start_token_id": (any_id, "one token id"),
            "suppress_tokens": (list_of(any_id), "a list of token ids"),
            "begin_suppress_tokens": (list_of(any_id), "a list of token ids"),
            "bad_words_ids": (
                list_of(lambda word: bool(word) and list_of(integer(0, vocab_size))(word)),
                f"a list of words, each a list of {ids}",
            ),
            "stop_strings": (
                lambda value: all(isinstance(text, str) and text for text in listed(value)),
                "a string that is not empty, or a list of them",
            ),
        }
        for name, (holds, wanted) in rules.items():
            if (value := getattr(self, name)) is not None and not holds(value):
                raise ValueError(f"{name}={value!r:.80} must be {wanted}.")
        if self.do_sample and self.num_beams > 1:
            raise ValueError(
                "Beam search does not sample here. Pass do_sample=False, or num_beams=1."
            )
        if not self.do_sample and self.num_return_sequences > self.num_beams:
            raise ValueError(
                f"num_return_sequences={self.num_return_sequences} needs do_sample=True, or at "
                f"least as many beams; num_beams is {self.num_beams}."
            )


def listed(value: object) -> list:
    """Makes a list of an option that takes None, one value or several."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
