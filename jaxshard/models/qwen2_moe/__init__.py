"""Qwen2's sparse models, which Qwen1.5-MoE is too."""

from jaxshard.models.qwen2_moe.model import Qwen2MoeForCausalLM, Qwen2MoeModel
from jaxshard.models.registry import register

__all__ = ["Qwen2MoeForCausalLM", "Qwen2MoeModel"]

register(Qwen2MoeForCausalLM, Qwen2MoeModel)
