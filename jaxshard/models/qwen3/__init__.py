"""Qwen3's dense models."""

from jaxshard.models.qwen3.model import Qwen3ForCausalLM, Qwen3Model

__all__ = ["Qwen3ForCausalLM", "Qwen3Model"]
