"""Qwen3's dense models."""

from jaxshard.models.qwen3.model import Qwen3ForCausalLM, Qwen3Model
from jaxshard.models.registry import register

__all__ = ["Qwen3ForCausalLM", "Qwen3Model"]

register(Qwen3ForCausalLM, Qwen3Model)
