"""Accounting for every tensor of a checkpoint and every parameter of a model."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxshard.formats.tensors import Tensor, unwrapped
from jaxshard.models.base import PretrainedModel
from jaxshard.models.registry import architecture_of
from jaxshard.text import misfit, some
from jaxshard.weights.parameters import stored_parameters

_OTHER_HEADS = ("lm_head.*", "score.*", "classifier.*", "qa_outputs.*", "multiple_choice_head.*")
_SHAPE_CURE = "Correct the sizes in config.json, or drop the override that changes them."
_QUANTISED = (".qweight", ".absmax", ".SCB", ".weight_scale", ".weight_scale_inv", ".weight_packed")


def match_tensors(
    model: PretrainedModel,
    stored: Mapping[str, Tensor],
    may_resize: bool = False,
    relabelled: bool = False,
) -> dict[str, Tensor]:
    """The checkpoint's tensors under the model's names. Only a new head's may be absent.

    With `may_resize`, position tables are fitted to the model's image size. With `relabelled`, a
    stored classifier for another number of labels gives way to a new one.
    """

    def bare(name: str) -> str:
        return name.removeprefix(f"{model.base_prefix}.")

    if packed := [name for name in stored if name.endswith(_QUANTISED)]:
        raise ValueError(
            f"The checkpoint is quantised ({some(packed, 2)}). Use unquantised weights."
        )
    shapes = {p.name: p.stored_shape for p in stored_parameters(model)}
    ours = {bare(name): name for name in shapes} | model.tied_names()
    other_heads = tuple(head for head in _OTHER_HEADS if not fnmatch.filter(ours, head))
    found: dict[str, Tensor] = {}
    unknown, vocabulary = [], getattr(model.config, "vocab_size", None)
    for name, tensor in unwrapped(stored).items():
        if (own := ours.get(bare(name))) is None:
            if not any(fnmatch.fnmatchcase(bare(name), p) for p in model.unused + other_heads):
                unknown.append(name)
            continue
        if relabelled and tensor.shape != shapes[own] and own.startswith(("score.", "classifier.")):
            continue
        if may_resize and tensor.shape != shapes[own]:
            tensor = _resized(model, own, tensor, shapes[own])
        cure = _SHAPE_CURE
        if shapes[own] == (vocabulary, *tensor.shape[1:]) and tensor.shape:
            cure = f"If tokens were added, load with vocab_size={tensor.shape[0]}."
        check_tensor(name, tensor, shapes[own], cure)
        if own in found and not np.array_equal(found[own].read(), tensor.read()):
            raise ValueError(
                f"The checkpoint holds {own!r} twice, once as {name!r}, with different values. If "
                "the head is not tied to the embedding, pass tie_word_embeddings=False."
            )
        found[own] = tensor
    same_class = architecture_of(model) in (model.config.architectures or ()) and not relabelled
    missing = [n for n in shapes if n not in found and (same_class or not model.is_head(n))]
    if missing or unknown:
        raise ValueError(
            f"The checkpoint does not fit {type(model).__name__}: {misfit(missing, unknown)}. "
            "Check that config.json and any overrides belong to these weights."
        )
    return found


def _resized(model: PretrainedModel, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    values = model.resized(name, tensor.read().astype(np.float32), shape)
    if values is None:
        return tensor
    return Tensor(values.shape, tensor.dtype, values.astype(tensor.dtype).__getitem__)


def check_tensor(name: str, tensor: Tensor, shape: tuple[int, ...], cure: str) -> None:
    if not jnp.issubdtype(tensor.dtype, jnp.floating):
        raise ValueError(f"{name!r} is {tensor.dtype}, so quantised. Use unquantised weights.")
    if tensor.shape != shape:
        raise ValueError(
            f"{name!r} has shape {tensor.shape} in the checkpoint, but the config makes it "
            f"{shape}. {cure}"
        )


def stored_dtype(tensors: Mapping[str, Tensor], float32_parts: Sequence[str] = ()) -> Any:
    """The one type of the floating-point tensors or, if they differ, one that holds them all.

    A float16 model keeps its `float32_parts` wide, and so is still float16.
    """
    floats = {n: t.dtype for n, t in tensors.items() if jnp.issubdtype(t.dtype, jnp.floating)}
    rest = {floats[n] for n in floats if not any(fnmatch.fnmatchcase(n, p) for p in float32_parts)}
    types = rest if rest == {np.dtype("f2")} else set(floats.values())
    return types.pop() if len(types) == 1 and np.dtype("f8") not in types else np.dtype("f4")
