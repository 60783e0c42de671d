"""The language models inside Qwen2.5-VL and Qwen3-VL, which are also their text-only classes."""

import copy
from collections.abc import Mapping
from typing import Any, Unpack

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from jaxshard.core.annotations import Config, Hidden
from jaxshard.core.tensors import Tensor, swapped
from jaxshard.layers import Qwen2DecoderLayer
from jaxshard.layers.contract import LayerOutput, LayerResult
from jaxshard.models.base import ModelOptions
from jaxshard.models.decoder_heads import CausalLM
from jaxshard.models.qwen2 import Qwen2Model
from jaxshard.models.qwen3 import Qwen3Model
from jaxshard.models.qwen3_moe import Qwen3MoeForCausalLM, Qwen3MoeModel

# The axis of `hidden_size` in a mixture's tensors, where their outputs come first.
_HIDDEN_AXES = {"gate_up_proj": 2, "down_proj": 1}


class DeepStackLayer(Qwen2DecoderLayer):
    """A decoder layer that adds `deep_features[k]` to the hidden states after layer `k`.

    The next layer adds them, so that `hidden_states` are without them, as in transformers. Only
    the last layer adds its own.
    """

    def __init__(self, *args: int, num_layers: int, **options: Any) -> None:
        super().__init__(*args, **options)
        self.num_layers = num_layers

    def __call__(  # type: ignore[override]
        self,
        hidden: Hidden,
        *,
        depth: ArrayLike,
        deep_features: tuple[Hidden, ...] = (),
        **inputs: PyTree,
    ) -> LayerResult:
        def added(hidden: Hidden, features: Hidden, is_due: Array) -> Hidden:
            return hidden + jnp.where(is_due, features, 0).astype(hidden.dtype)

        last, depth = self.num_layers - 1, jnp.asarray(depth)
        for number, features in enumerate(deep_features[:last]):
            hidden = added(hidden, features, depth == number + 1)
        output = LayerOutput.of(super().__call__(hidden, **inputs))
        for features in deep_features[last : last + 1]:
            output = output.replace(hidden=added(output.hidden, features, depth == last))
        return output.or_hidden()


class Qwen2_5_VLTextModel(Qwen2Model):
    """Qwen2.5-VL's language model with no head."""

    model_type = "qwen2_5_vl_text"


class Qwen3VLTextModel(Qwen3Model):
    """Qwen3-VL's language model with no head. Its first layers also take features of images."""

    model_type, layer_class = "qwen3_vl_text", DeepStackLayer

    def layer_types(self) -> list[str]:
        return ["full_attention"] * self.config.num_hidden_layers

    def layer_options(self) -> dict[str, Any]:
        return super().layer_options() | {"num_layers": self.config.num_hidden_layers}

    def per_layer(self) -> dict[str, list[int]]:
        return super().per_layer() | {"depth": list(range(self.config.num_hidden_layers))}


class Qwen3VLMoeTextModel(Qwen3VLTextModel, Qwen3MoeModel):
    """Qwen3-VL-MoE's language model with no head."""

    model_type, table = "qwen3_vl_moe_text", Qwen3MoeModel.table

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        config = copy.deepcopy(config)
        if not vars(config).setdefault("norm_topk_prob", True):
            raise ValueError("norm_topk_prob=False is not supported: Qwen3-VL always normalises.")
        super().__init__(config, **options)


class _WithSections(CausalLM):
    @classmethod
    def exported_fields(cls, config: Config, fields: dict[str, Any]) -> dict[str, Any]:
        """transformers 4 reads `mrope_section` from `rope_scaling`, even of the default type."""
        rope = {key: value for key, value in config.rope_parameters.items() if key != "rope_theta"}
        return super().exported_fields(config, fields) | {"rope_scaling": rope}


class Qwen2_5_VLForCausalLM(_WithSections, base=Qwen2_5_VLTextModel):
    """Qwen2.5-VL for text alone."""


class Qwen3VLForCausalLM(_WithSections, base=Qwen3VLTextModel):
    """Qwen3-VL for text alone."""


class Qwen3VLMoeForCausalLM(_WithSections, Qwen3MoeForCausalLM, base=Qwen3VLMoeTextModel):
    """Qwen3-VL-MoE for text alone.

    The published files hold the experts with their inputs first, and transformers 4 and vLLM read
    only that. transformers 5 reads both layouts, and holds and writes the other one.
    """

    keeps_experts_fused = True

    @classmethod
    def imported_tensors(cls, config: Config, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tensors = super().imported_tensors(config, tensors)
        return with_outputs_first(tensors, config.hidden_size)

    @classmethod
    def as_published(cls, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        experts = _experts_among(tensors)
        if any(tensor.shape[1] == tensor.shape[2] for tensor in experts.values()):
            return tensors  # transformers 5 takes any square tensor to have its outputs first
        return tensors | {name: swapped(tensor) for name, tensor in experts.items()}


def with_outputs_first(tensors: Mapping[str, Tensor], hidden_size: int) -> dict[str, Tensor]:
    """A file's tensors, with its experts transposed if they have their inputs first.

    One of a mixture's two tensors may be square, but never both, so the other one tells.
    """
    experts = _experts_among(tensors)
    widths = {t.shape[_HIDDEN_AXES[name.rpartition(".")[2]]] for name, t in experts.items()}
    if widths <= {hidden_size}:
        return dict(tensors)
    return {**tensors, **{name: swapped(tensor) for name, tensor in experts.items()}}


def _experts_among(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    ends = tuple(f".experts.{leaf}" for leaf in _HIDDEN_AXES)
    return {name: t for name, t in tensors.items() if name.endswith(ends) and len(t.shape) == 3}
