"""OPT."""

from jaxshard.models.opt.model import OPTForCausalLM, OPTModel
from jaxshard.models.registry import register

__all__ = ["OPTForCausalLM", "OPTModel"]

register(OPTForCausalLM, OPTModel)
