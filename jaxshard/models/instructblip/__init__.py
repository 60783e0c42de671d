"""InstructBLIP."""

from jaxshard.models.instructblip.model import InstructBlipForConditionalGeneration
from jaxshard.models.registry import register

__all__ = ["InstructBlipForConditionalGeneration"]

register(InstructBlipForConditionalGeneration)
