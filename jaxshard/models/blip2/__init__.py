"""BLIP-2."""

from jaxshard.models.blip2.model import Blip2ForConditionalGeneration, Blip2Model
from jaxshard.models.blip2.qformer import Blip2QFormerModel
from jaxshard.models.blip2.retrieval import Blip2ForImageTextRetrieval
from jaxshard.models.blip2.vision import Blip2VisionModel
from jaxshard.models.registry import register

register(Blip2ForConditionalGeneration, Blip2Model, Blip2ForImageTextRetrieval)
register(Blip2QFormerModel, Blip2VisionModel)
