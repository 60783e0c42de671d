"""Refusing checkpoints that another library quantised.

The config alone does not tell: a model that was dequantised again, as merging QLoRA's adapters
does, keeps its `quantization_config`. Such a checkpoint is loaded.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import jax.numpy as jnp

from jaxshard.core.fields import Json
from jaxshard.core.tensors import Tensor
from jaxshard.core.text import some
from jaxshard.io.formats import weight_files
from jaxshard.io.formats.json_files import read_json

FIELD = "quantization_config"
_SUFFIXES = (".qweight", ".absmax", ".SCB", ".weight_scale", ".weight_scale_inv", ".weight_packed")
# The methods that show in the tensors. Others, such as BitNet, round plain weights at run time.
_VISIBLE_METHODS = ("bitsandbytes", "gptq", "awq", "fp8", "fbgemm_fp8", "compressed-tensors")

Reader = Callable[[], dict[str, Tensor]]


def quantized_names(names: Iterable[str]) -> list[str]:
    """The names that only quantised checkpoints have."""
    return [name for name in names if name.endswith(_SUFFIXES)]


def refuse_if_quantized(
    config: Json, read: Reader, name: str | None, folder: Path | None
) -> Reader:
    """Wraps `read` for a checkpoint with a `quantization_config`, to accept only plain tensors."""
    method = config.get("quant_method") if isinstance(config, Mapping) else None
    method = getattr(method, "value", method) or "bitsandbytes"  # its oldest configs name none

    def refusal(evidence: str = "") -> ValueError:
        return ValueError(
            f"{name or 'The model'} is quantised: its {FIELD} says {method!r}.{evidence} Use the "
            "unquantised checkpoint, with quantize='nf4' or 'int8' if you like. For an adapter, "
            "load that unquantised base model, then call js.load_lora."
        )

    # An index tells before the weights are downloaded.
    indexes = [folder / index for index in weight_files.INDEXES] if folder else []
    listed = (read_json(index).get("weight_map") for index in indexes if index.is_file())
    is_listed = any(quantized_names(names) for names in listed if isinstance(names, dict))
    if is_listed or method not in _VISIBLE_METHODS:
        raise refusal()

    def read_plain() -> dict[str, Tensor]:
        try:
            tensors = read()
        except (ValueError, FileNotFoundError) as error:
            raise refusal(f" {error}") from None
        weights = (name for name in tensors if name.endswith(".weight"))
        codes = [name for name in weights if not jnp.issubdtype(tensors[name].dtype, jnp.floating)]
        if found := quantized_names(tensors) + codes:
            raise refusal(f" It holds {some(found, 2)}.")
        return tensors

    return read_plain
