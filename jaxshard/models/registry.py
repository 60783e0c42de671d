"""Finding the class for a config."""

from typing import Any

from jaxshard.models import blip2, gpt, opt, qwen2, qwen3, sam, siglip, t5
from jaxshard.models.base import PretrainedModel

CLASSES: dict[str, type[PretrainedModel]] = {
    name: getattr(family, name)
    for family in (gpt, qwen2, qwen3, opt, t5, sam, siglip, blip2)
    for name in family.__all__
    if PretrainedModel in getattr(getattr(family, name), "__mro__", ())
}
_OLD_NAMES = {"T5WithLMHeadModel": "T5ForConditionalGeneration"}
# For a config that names no architecture.
DEFAULT_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "llama": "LlamaForCausalLM",
    "opt": "OPTForCausalLM",
    "t5": "T5ForConditionalGeneration",
    "sam": "SamModel",
    "sam_vision_model": "SamVisionModel",
    "siglip": "SiglipModel",
    "siglip_vision_model": "SiglipVisionModel",
    "siglip_text_model": "SiglipTextModel",
    "blip-2": "Blip2ForConditionalGeneration",
    "blip_2_vision_model": "Blip2VisionModel",
    "blip_2_qformer": "Blip2QFormerModel",
}


def check_supported(model_type: Any, architectures: Any) -> None:
    if not isinstance(model_type, str) or model_type not in DEFAULT_CLASSES:
        raise ValueError(
            f"The model type {model_type!r} (architectures {architectures!r}) is not supported. "
            f"Use a checkpoint of one of these types: {', '.join(DEFAULT_CLASSES)}."
        )


def model_class(config: Any, cls: Any = None) -> type[PretrainedModel]:
    """`cls`, given as a class or its name, or else the class that the config names."""
    check_supported(getattr(config, "model_type", None), getattr(config, "architectures", None))
    if isinstance(cls, type) and issubclass(cls, PretrainedModel):
        return cls
    wanted = cls or (config.architectures or [DEFAULT_CLASSES[config.model_type]])[0]
    wanted = _OLD_NAMES.get(wanted, wanted)
    if wanted not in CLASSES:
        family = [f"js.{name}" for name, c in CLASSES.items() if c.model_type == config.model_type]
        raise ValueError(
            f"The architecture {wanted!r} is not supported. Pass one of these as cls: "
            f"{', '.join(family)}."
        )
    return CLASSES[wanted]


def architecture_of(model: Any) -> str:
    """The name under which transformers knows a model's class, or its nearest ancestor."""
    known = (cls.__name__ for cls in type(model).__mro__ if CLASSES.get(cls.__name__) is cls)
    return next(known, type(model).__name__)
