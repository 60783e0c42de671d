"""The part of PEFT's `adapter_config.json` that we read, and the checks on all of it."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from packaging.version import InvalidVersion, Version

from jaxshard.core.fields import check_types
from jaxshard.core.text import some

CONFIG = "adapter_config.json"
MERGE_IN_PEFT = "with PEFT's merge_and_unload, and load the result."  # how errors end

# The tensors show what these keys chose, or they only guided the first values.
_WITHOUT_EFFECT = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("inference_mode", "fan_in_fan_out", "runtime_config", "use_qalora"),
    *("qalora_group_size", "megatron_core", "megatron_config", "loftq_config", "eva_config"),
    *("corda_config", "astra_config", "lora_ga_config", "modules_to_tie", "target_modules_to_tie"),
)
_UNSUPPORTED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("monteclora_config", "use_bdlora", "velora_config"),
)
# Values of `init_lora_weights` that do not change the base model, as PiSSA does.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_NEWEST_KNOWN = (0, 22)  # the release of PEFT whose keys are listed here


@dataclasses.dataclass(frozen=True)
class PeftConfig:
    """The keys of PEFT's `LoraConfig` that matter when an adapter is loaded."""

    r: int = 0
    lora_alpha: int | float = 8
    lora_dropout: int | float | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, int | float] | None = None
    use_rslora: bool | None = None
    use_dora: bool | None = None
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    ensure_weight_tying: bool | None = None
    init_lora_weights: bool | str | None = None
    peft_type: str | None = None
    peft_version: str | None = None
    task_type: str | None = None
    auto_mapping: dict | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None

    @classmethod
    def parse(cls, content: Mapping[str, Any], folder: Path, strict: bool) -> Self:
        """Raises for a variant of LoRA that we lack, and for a value of the wrong type or range."""
        types = {field.name: field.type for field in dataclasses.fields(cls)}
        unsupported = [key for key in _UNSUPPORTED if content.get(key)]
        if content.get("peft_type", "LORA") != "LORA":
            unsupported = [f"peft_type={content['peft_type']}"]
        else:
            check_types(content, types, folder / CONFIG)
            if content.get("init_lora_weights", True) not in _PLAIN_INITS:
                unsupported = [f"init_lora_weights={content['init_lora_weights']}"]
        if unsupported:
            raise ValueError(
                f"{folder} uses {some(unsupported)}, and only LoRA and DoRA are supported. Merge "
                f"it {MERGE_IN_PEFT}"
            )
        config = cls(**{key: content[key] for key in content.keys() & types})
        config._check_ranges(folder)
        if strict:
            config._check_keys(content, folder)
        return config

    def _check_ranges(self, folder: Path) -> None:
        ranks = [self.r, *(self.rank_pattern or {}).values()]
        alphas = [self.lora_alpha, *(self.alpha_pattern or {}).values()]
        wrong = [f"{rank} in r or rank_pattern" for rank in ranks if rank < 1]
        wrong += [f"{a} in lora_alpha or alpha_pattern" for a in alphas if not math.isfinite(a)]
        if not 0 <= (self.lora_dropout or 0) < 1:
            wrong.append(f"{self.lora_dropout} in lora_dropout")
        if wrong:
            raise ValueError(
                f"{folder / CONFIG} has {wrong[0]}, which is out of range. Correct it."
            )

    def _check_keys(self, content: Mapping[str, Any], folder: Path) -> None:
        """Refuses an unknown key: in a later PEFT it may choose a variant that we would misread.

        If a release that we know wrote the config, that release ignored the key too.
        """
        known = {*vars(self), *_WITHOUT_EFFECT, *_UNSUPPORTED}
        unknown = [key for key, value in content.items() if value and key not in known]
        if unknown and (self.version is None or self.version.release[:2] > _NEWEST_KNOWN):
            raise ValueError(
                f"{folder / CONFIG} sets {some(unknown)}, which PEFT 0.22 does not know. If that "
                "leaves the adapter's outputs alone, remove it. Otherwise merge the adapter "
                f"{MERGE_IN_PEFT}"
            )

    @property
    def version(self) -> Version | None:
        """The release of PEFT that wrote it. Those before 0.18, and `save_lora`, name none."""
        try:
            return Version((self.peft_version or "").partition("@")[0])
        except InvalidVersion:
            return None

    @property
    def rank_exponent(self) -> float:
        """An adapter's scale is `alpha / rank**rank_exponent`."""
        return 0.5 if self.use_rslora else 1
