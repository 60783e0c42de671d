"""The model families, and what a new one is built from."""

from jaxshard.models import blip2, gpt, instructblip, opt, qwen2, qwen3, sam, sam2, siglip, t5  # noqa: F401
from jaxshard.models.base import PretrainedModel, SingleStack
from jaxshard.models.decoder import Decoder
from jaxshard.models.decoder_heads import CausalLM, SequenceClassifier, TokenClassifier
from jaxshard.models.naming import InputsFirst, label_weights, nested

__all__ = [
    "CausalLM",
    "Decoder",
    "InputsFirst",
    "PretrainedModel",
    "SequenceClassifier",
    "SingleStack",
    "TokenClassifier",
    "label_weights",
    "nested",
]
