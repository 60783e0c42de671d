"""GPT-2."""

from jaxshard.layers.decoder_blocks import GPTBlock
from jaxshard.models.gpt.model import GPT2ForSequenceClassification, GPT2LMHeadModel, GPT2Model

__all__ = ["GPT2ForSequenceClassification", "GPT2LMHeadModel", "GPT2Model", "GPTBlock"]
