"""Taking over a live PyTorch model."""

import contextlib
from typing import Any

from jaxshard.io.companions import GENERATION_CONFIG
from jaxshard.io.formats.pytorch_format import from_state_dict
from jaxshard.io.load import from_pretrained
from jaxshard.io.source import Source
from jaxshard.models.provenance import Provenance
from jaxshard.models.registry import CLASSES


def from_torch(module: Any, **options: Any) -> Any:
    """A copy of a transformers model, with the options of `from_pretrained`.

    It may be wrapped by `torch.compile` or `DistributedDataParallel`, and lie on any device. The
    tokenizer of the checkpoint that it was loaded from follows it when it is saved.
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
    name = getattr(module, "name_or_path", None) or None
    files, provenance = dict[str, bytes](), Provenance()
    with contextlib.suppress(OSError, ValueError):  # it may come from no checkpoint that we read
        if name is not None:
            commit = getattr(module.config, "_commit_hash", None)
            loaded_from = Source.reopen(Provenance(name, commit), local_files_only=True)
            files, provenance = loaded_from.files, loaded_from.provenance
    if (settings := getattr(module, "generation_config", None)) is not None:
        files[GENERATION_CONFIG] = settings.to_json_string().encode()
    source = Source(
        name, config, lambda: from_state_dict(module.state_dict()), files, provenance=provenance
    )
    return from_pretrained(source, **options)
