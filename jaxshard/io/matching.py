"""Accounting for every tensor of a checkpoint and every parameter of a model."""

import fnmatch
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxshard.core.text import misfit, some
from jaxshard.io import experts, prequantized
from jaxshard.io.configs import resizes_images
from jaxshard.io.formats.tensors import Tensor, cast, unwrapped
from jaxshard.io.parameters import stored_parameters
from jaxshard.layers.precision import float_type
from jaxshard.models.base import PretrainedModel
from jaxshard.models.registry import architecture_of

_OTHER_HEADS = ("lm_head.*", "score.*", "classifier.*", "qa_outputs.*", "multiple_choice_head.*")
_SHAPE_CURE = "Correct the sizes in config.json, or drop the override that changes them."


def match_overridden(
    model: PretrainedModel,
    stored: Mapping[str, Tensor],
    overrides: Mapping[str, Any],
    ignore: Sequence[str] | str,
) -> dict[str, Tensor]:
    """`match_tensors`, for a model that was built with these config overrides."""
    relabelled = "num_labels" in overrides
    return match_tensors(model, stored, resizes_images(overrides), relabelled, ignore=ignore)


def match_tensors(
    model: PretrainedModel,
    stored: Mapping[str, Tensor],
    may_resize: bool = False,
    relabelled: bool = False,
    *,
    ignore: Sequence[str] | str = (),
) -> dict[str, Tensor]:
    """The checkpoint's tensors under the model's names. Only a new head's may be absent.

    With `may_resize`, position tables are fitted to the model's image size. With `relabelled`, a
    stored classifier for another number of labels gives way to a new one. Tensors that match a glob
    in `ignore` count as absent.
    """

    def bare(name: str) -> str:
        return name.removeprefix(f"{model.base_prefix}.")

    kept = without_ignored(stored, ignore, model.base_prefix)
    if packed := prequantized.packed(kept):
        raise ValueError(
            f"The checkpoint is quantised ({some(packed, 2)}). Use unquantised weights."
        )
    kept = experts.fused(model, kept)
    shapes = {p.name: p.stored_shape for p in stored_parameters(model)}
    ours = {bare(name): name for name in shapes} | model.tied_names()
    other_heads = tuple(head for head in _OTHER_HEADS if not fnmatch.filter(ours, head))
    passed_over = model.unused + model.carried + other_heads
    found: dict[str, Tensor] = {}
    stored_as: dict[str, str] = {}
    unknown, vocabulary = [], getattr(model.config, "vocab_size", None)
    for name, tensor in kept.items():
        if (own := ours.get(bare(name))) is None:
            if not any(fnmatch.fnmatchcase(bare(name), glob) for glob in passed_over):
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
            copy, original = sorted((name, stored_as[own]), key=lambda n: bare(n) == bare(own))
            is_tie = bare(copy) != bare(original)
            untie = "If they are not tied, pass tie_word_embeddings=False. " * is_tie
            raise ValueError(
                f"The checkpoint's {copy!r} differs from its {original!r}, and the model holds "
                f"them as one. {untie}To keep only {original!r}, pass {_ignoring([copy])}."
            )
        found[own], stored_as[own] = tensor, name
    found = {name: found[same] for name, same in model.copies.items() if same in found} | found
    same_class = architecture_of(model) in (model.config.architectures or ()) and not relabelled
    missing = [n for n in shapes if n not in found and (same_class or not model.is_head(n))]
    if missing or unknown:
        dropped = {ours.get(bare(name)) for name in unwrapped(stored).keys() - kept.keys()}
        raise ValueError(
            f"The checkpoint does not fit {type(model).__name__}: {misfit(missing, unknown)}. "
            + _cure_for_misfit(model, missing, unknown, [n for n in missing if n in dropped])
        )
    return found


def globs_in(ignore: Sequence[str] | str) -> tuple[str, ...]:
    """The option `ignore_tensors`, checked."""
    globs: Any = [ignore] if isinstance(ignore, str) else () if ignore is None else ignore
    if not isinstance(globs, Collection) or not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"ignore_tensors is {ignore!r}. Give names or globs, like ['v_head.*'].")
    return tuple(globs)


def without_ignored(
    stored: Mapping[str, Tensor], ignore: Sequence[str] | str, base_prefix: str = ""
) -> dict[str, Tensor]:
    """The tensors whose names match no glob. The base prefix is optional on both sides."""
    globs = globs_in(ignore)

    def is_ignored(name: str) -> bool:
        bare = name.removeprefix(f"{base_prefix}.")
        return any(
            fnmatch.fnmatchcase(name, glob)
            or fnmatch.fnmatchcase(bare, glob.removeprefix(f"{base_prefix}."))
            for glob in globs
        )

    return {name: t for name, t in unwrapped(stored).items() if not is_ignored(name)}


def _cure_for_misfit(
    model: PretrainedModel, missing: list[str], unknown: list[str], dropped: list[str]
) -> str:
    if dropped:
        return f"The model needs {some(dropped)}, so leave that out of ignore_tensors."
    cure = "Check that config.json and any overrides belong to these weights."
    headless = getattr(model, "base_class", None)
    if missing and headless and all(map(model.is_head, missing)):
        name = headless.__name__
        package = "js." * headless.__module__.startswith("jaxshard.")
        cure += (
            f" If it is an embedder, with no head, pass cls={package}{name} (on the command line, "
            f"--set architectures='[\"{name}\"]')."
        )
    if unknown and not missing:
        cure += f" To load it without them, pass {_ignoring(_globs_for(model, unknown))}."
    return cure


def _globs_for(model: PretrainedModel, unknown: list[str]) -> list[str]:
    """For each name, the widest glob that covers none of the model's own."""
    own = [p.name.removeprefix(f"{model.base_prefix}.") for p in stored_parameters(model)]
    own += [f"{model.base_prefix}.{name}" for name in own] + list(model.tied_names())
    taken = {name[: at + 1] for name in own for at, c in enumerate(name) if c == "."}

    def widest(name: str) -> str:
        starts = (name[: at + 1] for at, c in enumerate(name) if c == ".")
        return next((f"{start}*" for start in starts if start not in taken), name)

    return list(dict.fromkeys(map(widest, unknown)))


def _ignoring(globs: list[str]) -> str:
    return f"ignore_tensors=[{some(globs)}] (on the command line, --ignore-tensors {globs[0]!r})"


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


def rounded(
    tensors: Mapping[str, Tensor], dtype: str | None, float32_parts: Sequence[str]
) -> dict[str, Tensor]:
    """The tensors as a model holds them under `param_dtype=dtype`."""
    narrow = None if dtype is None else float_type(dtype)
    wide = [
        n for glob in float32_parts if narrow == np.float16 for n in fnmatch.filter(tensors, glob)
    ]
    return cast(tensors, narrow) | {name: tensors[name] for name in wide}


def stored_dtype(tensors: Mapping[str, Tensor], float32_parts: Sequence[str] = ()) -> Any:
    """The one type of the floating-point tensors or, if they differ, one that holds them all.

    A float16 model keeps its `float32_parts` wide, and so is still float16.
    """
    floats = {n: t.dtype for n, t in tensors.items() if jnp.issubdtype(t.dtype, jnp.floating)}
    rest = {floats[n] for n in floats if not any(fnmatch.fnmatchcase(n, p) for p in float32_parts)}
    types = rest if rest == {np.dtype("f2")} else set(floats.values())
    return types.pop() if len(types) == 1 and np.dtype("f8") not in types else np.dtype("f4")
