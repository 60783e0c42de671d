"""Telling a checkpoint that another library quantised from one whose config only says so.

A model that was expanded again, as merging QLoRA's adapters does, keeps its `quantization_config`.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import jax.numpy as jnp

from jaxshard.core.text import some
from jaxshard.io.formats import weight_files
from jaxshard.io.formats.json_files import read_json
from jaxshard.io.formats.tensors import Tensor

FIELD = "quantization_config"
_PACKED = (".qweight", ".absmax", ".SCB", ".weight_scale", ".weight_scale_inv", ".weight_packed")
# These show in the tensors. Others, such as BitNet's, may round plain weights as they run.
_STORE_CODES = ("bitsandbytes", "gptq", "awq", "fp8", "fbgemm_fp8", "compressed-tensors")

Reader = Callable[[], dict[str, Tensor]]


def packed(names: Iterable[str]) -> list[str]:
    """The names that only quantised checkpoints have."""
    return [name for name in names if name.endswith(_PACKED)]


def if_stale(claim: object, read: Reader, name: str | None, folder: Path | None) -> Reader:
    """`read`, but it refuses the tensors unless they belie the `quantization_config`."""
    method = claim.get("quant_method") if isinstance(claim, Mapping) else None
    method = getattr(method, "value", method) or "bitsandbytes"  # whose oldest configs name none

    def refusal(evidence: str = "") -> ValueError:
        return ValueError(
            f"{name or 'The model'} is quantised: its {FIELD} says {method!r}.{evidence} Use the "
            "unquantised checkpoint, with quantize='nf4' or 'int8' if you like. For an adapter, "
            "load that unquantised base model, then call js.load_lora."
        )

    # An index tells before the weights are downloaded.
    indexes = [folder / index for index in weight_files.STANDARD[1::2]] if folder else []
    listed = (read_json(index).get("weight_map") for index in indexes if index.is_file())
    if method not in _STORE_CODES or any(packed(m) for m in listed if isinstance(m, dict)):
        raise refusal()

    def read_plain() -> dict[str, Tensor]:
        try:
            tensors = read()
        except (ValueError, FileNotFoundError) as error:
            raise refusal(f" {error}") from None
        weights = (name for name in tensors if name.endswith(".weight"))
        codes = [name for name in weights if not jnp.issubdtype(tensors[name].dtype, jnp.floating)]
        if found := packed(tensors) + codes:
            raise refusal(f" It holds {some(found, 2)}.")
        return tensors

    return read_plain
