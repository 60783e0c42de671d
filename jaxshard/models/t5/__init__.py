"""T5 and Flan-T5."""

from jaxshard.models.registry import register
from jaxshard.models.t5.model import T5ForConditionalGeneration

register(T5ForConditionalGeneration)
