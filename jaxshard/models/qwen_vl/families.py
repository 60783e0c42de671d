"""Each Qwen model that sees: its tower, its language model, and its checkpoints' names."""

import re
from collections.abc import Mapping
from typing import ClassVar

from jaxshard.core.annotations import Config
from jaxshard.core.tensors import Tensor, renamed
from jaxshard.models.decoder_heads import CausalLM
from jaxshard.models.naming import nested
from jaxshard.models.qwen2 import BUFFERS
from jaxshard.models.qwen3_5 import Qwen3_5ForCausalLM
from jaxshard.models.qwen3_5_moe import Qwen3_5MoeForCausalLM
from jaxshard.models.qwen_vl import text
from jaxshard.models.qwen_vl.model import QwenVL
from jaxshard.models.qwen_vl.patches import SECONDS
from jaxshard.models.qwen_vl.tower import Qwen2_5_VisionModel, Qwen3VisionModel

_BLOCK = {
    "norm1": "attention_norm",
    "attn.qkv": "attention.qkv",
    "attn.proj": "attention.output",
    "norm2": "mlp_norm",
}
_GATED = {f"mlp.{part}_proj": f"mlp.{part}" for part in ("gate", "up", "down")}
_PLAIN = {"mlp.linear_fc1": "mlp.up", "mlp.linear_fc2": "mlp.down"}
_MERGER = {"norm": "norm", "linear_fc1": "up", "linear_fc2": "down"}
_QWEN2_5 = {
    "patch_embed.proj.weight": "vision_model.patch_weight",
    **nested(_BLOCK | _GATED, "blocks.{}.", "vision_model.stack.layers.{}."),
    **nested({"ln_q": "norm", "mlp.0": "up", "mlp.2": "down"}, "merger.", "projector."),
}
_QWEN3 = {
    "patch_embed.proj.weight": "vision_model.patch_weight",
    "patch_embed.proj.bias": "vision_model.patch_bias",
    "pos_embed.weight": "vision_model.positions",
    **nested(_BLOCK | _PLAIN, "blocks.{}.", "vision_model.stack.layers.{}."),
    **nested(_MERGER, "merger.", "projector."),
    **nested(_MERGER, "deepstack_merger_list.{}.", "deep_projectors.{}."),
}


class Qwen2_5_VLForConditionalGeneration(QwenVL):
    """Qwen2.5-VL. Its files keep the names that transformers' modules had when it came out."""

    model_type, unused, tower_table = "qwen2_5_vl", BUFFERS, nested(_QWEN2_5, "model.visual.", "")
    tower_class, language_class = Qwen2_5_VisionModel, text.Qwen2_5_VLForCausalLM
    sections, interleaved = (16, 24, 24), False
    generation_inputs = (*QwenVL.generation_inputs, SECONDS)

    @classmethod
    def imported_tensors(cls, config: Config, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        def own_name(name: str) -> str:
            name = re.sub(r"^model\.(?!language_model\.|visual\.)", cls.language_prefix, name)
            return re.sub(r"^visual\.", "model.visual.", name)

        return renamed(tensors, own_name)

    @classmethod
    def file_name(cls, name: str) -> str:
        return name.replace(cls.language_prefix, "model.").replace("model.visual.", "visual.")


class Qwen3VLForConditionalGeneration(QwenVL):
    """Qwen3-VL, whose first decoder layers also get features from the middle of the tower."""

    model_type, unused, tower_table = "qwen3_vl", BUFFERS, nested(_QWEN3, "model.visual.", "")
    tower_class, sections = Qwen3VisionModel, (24, 20, 20)
    language_class: ClassVar[type[CausalLM]] = text.Qwen3VLForCausalLM


class Qwen3VLMoeForConditionalGeneration(Qwen3VLForConditionalGeneration):
    """Qwen3-VL with mixtures of experts."""

    model_type, language_class = "qwen3_vl_moe", text.Qwen3VLMoeForCausalLM
    keeps_experts_fused = True

    @classmethod
    def imported_tensors(cls, config: Config, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return text.with_outputs_first(tensors, config.text_config.hidden_size)

    @classmethod
    def as_published(cls, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return cls.language_class.as_published(tensors)


class Qwen3_5ForConditionalGeneration(Qwen3VLForConditionalGeneration):
    """Qwen3.5 with its tower, which is Qwen3-VL's without the features from its middle."""

    model_type, sections = "qwen3_5", (11, 11, 10)
    language_class: ClassVar[type[CausalLM]] = Qwen3_5ForCausalLM
    carried, float32_parts = Qwen3_5ForCausalLM.carried, Qwen3_5ForCausalLM.float32_parts


class Qwen3_5MoeForConditionalGeneration(Qwen3_5ForConditionalGeneration):
    """Qwen3.5-MoE with its tower."""

    model_type, language_class = "qwen3_5_moe", Qwen3_5MoeForCausalLM
