"""Taking over a live PyTorch model."""

from typing import Any

from jaxshard.formats.pytorch_format import from_state_dict
from jaxshard.models.registry import CLASSES
from jaxshard.weights.load import from_pretrained
from jaxshard.weights.source import Source


def from_torch(module: Any, **options: Any) -> Any:
    """A copy of a transformers model, with the options of `from_pretrained`.

    It may be wrapped by `torch.compile` or `DistributedDataParallel`, and lie on any device.
    """
    while (inner := getattr(module, "_orig_mod", getattr(module, "module", None))) is not None:
        module = inner
    if not (hasattr(module, "state_dict") and hasattr(getattr(module, "config", 0), "to_dict")):
        raise TypeError(
            f"from_torch takes a transformers model, not a {type(module).__name__}. For a file or "
            "a folder, use js.from_pretrained."
        )
    if getattr(module, "peft_config", None):
        raise ValueError(
            "This model has a PEFT adapter. Pass model.merge_and_unload(), or save the adapter and "
            "give its folder to js.from_pretrained."
        )
    names = [cls.__name__ for cls in type(module).__mro__]
    architecture = next((name for name in names if name in CLASSES), names[0])
    config = module.config.to_dict() | {"architectures": [architecture]}
    files = {}
    if (settings := getattr(module, "generation_config", None)) is not None:
        files["generation_config.json"] = settings.to_json_string().encode()
    name = getattr(module, "name_or_path", None) or None
    source = Source(name, config, lambda: from_state_dict(module.state_dict()), files)
    return from_pretrained(source, **options)
