"""SigLIP, and its vision transformer from plain sizes."""

from jaxshard.models.registry import register
from jaxshard.models.siglip.model import SiglipModel, sigmoid_loss
from jaxshard.models.siglip.text import SiglipTextModel
from jaxshard.models.siglip.transformer import AttentionPool, SiglipEncoderLayer, VisionTransformer
from jaxshard.models.siglip.vision import SiglipForImageClassification, SiglipVisionModel

__all__ = [
    "AttentionPool",
    "SiglipEncoderLayer",
    "SiglipForImageClassification",
    "SiglipModel",
    "SiglipTextModel",
    "SiglipVisionModel",
    "VisionTransformer",
    "sigmoid_loss",
]

register(SiglipModel, SiglipForImageClassification, SiglipTextModel, SiglipVisionModel)
