"""OPT."""

from jaxshard.models.opt.model import OPTForCausalLM, OPTModel

__all__ = ["OPTForCausalLM", "OPTModel"]
