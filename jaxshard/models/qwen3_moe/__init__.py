"""Qwen3's sparse models."""

from jaxshard.models.qwen3_moe.model import Qwen3MoeForCausalLM, Qwen3MoeModel
from jaxshard.models.registry import register

__all__ = ["Qwen3MoeForCausalLM", "Qwen3MoeModel"]

register(Qwen3MoeForCausalLM, Qwen3MoeModel)
