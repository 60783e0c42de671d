"""SAM 2 on images. The prompts, the losses and the predictor are SAM's."""

from jaxshard.models.registry import register
from jaxshard.models.sam2.encoder import Sam2VisionModel
from jaxshard.models.sam2.model import Sam2Model

register(Sam2Model, Sam2VisionModel)
