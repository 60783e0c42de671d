"""Segment Anything: the model, and what turns its logits into masks."""

from jaxshard.models.registry import register
from jaxshard.models.sam.encoder import SamVisionLayer, SamVisionModel
from jaxshard.models.sam.inputs import prepare_inputs
from jaxshard.models.sam.losses import dice_loss, focal_loss, iou_loss
from jaxshard.models.sam.masks import post_process_masks
from jaxshard.models.sam.model import SamModel
from jaxshard.models.sam.predictor import SamPredictor
from jaxshard.models.sam.prompts import pad_prompts

__all__ = [
    "SamModel",
    "SamPredictor",
    "SamVisionLayer",
    "SamVisionModel",
    "dice_loss",
    "focal_loss",
    "iou_loss",
    "pad_prompts",
    "post_process_masks",
    "prepare_inputs",
]

register(SamModel, SamVisionModel)
