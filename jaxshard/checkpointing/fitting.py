"""Checks that a step's tensors fit a model and its optimizer, before a restore changes them."""

import dataclasses
import functools

import numpy as np

from jaxshard.checkpointing.migration import Migration
from jaxshard.checkpointing.reading import StoredStep
from jaxshard.checkpointing.state import TrainState
from jaxshard.core.tensors import Region, Tensor
from jaxshard.core.text import misfit, some
from jaxshard.layers.quantized import method_of


def match_tensors(state: TrainState, step: StoredStep) -> dict[str, Tensor]:
    """Returns the step's tensor for each entry of `state`. Raises if names or shapes differ."""
    entries = {entry.name: entry for entry in state.entries}
    tensors, what = _requested_tensors(state, step), step.name[0].upper() + step.name[1:]
    _check_quantized_alike(state, step, what)
    bounds = {name: step.manifest["tensors"][name].get("bound_to") for name in tensors}
    Migration(tensors, bounds).apply(entries, what)
    # Either side may lack the random state of dropout, if its rate is zero, and the counter of a
    # schedule, if the learning rate is constant. Steps of an earlier release lack `Original`s.
    missing = {name for name in entries.keys() - tensors.keys() if not entries[name].may_be_absent}
    unknown = {
        n for n in tensors.keys() - entries.keys() if not _is_dropout_or_counter(n, tensors[n])
    }
    for prefix in state.optimizers:
        tensors |= _new_counters(prefix, missing, tensors)
    if (missing := missing - tensors.keys()) or unknown:
        problems = misfit(sorted(missing), sorted(unknown), 4)
        lacks_rows = any(".token_adapter." in name for name in missing)
        raise ValueError(
            f"{what} does not fit: {problems}. Build the model and the optimizer as "
            "they were saved, with the same adapters and wrt."
            + " To leave added tokens frozen, give add_lora trainable_token_indices=[]."
            * lacks_rows
        )
    for name in sorted(entries.keys() & tensors.keys()):
        entry = entries[name]
        if bounds.get(name) != entry.bound_to:
            raise ValueError(
                f"{what} has optimizer state, {name!r}, that depends on its parameter's padding. "
                "Restore it with the same pipeline and vocab_multiple, or without the optimizer."
            )
        if tensors[name].shape != entry.spec.stored_shape:
            raise ValueError(
                f"{what} holds {name!r} with shape {tensors[name].shape}, but here it is "
                f"{entry.spec.stored_shape}. Build the model with the same config."
            )
    return tensors


def refuse_rounding(
    state: TrainState, tensors: dict[str, Tensor], step: StoredStep
) -> dict[str, Tensor]:
    """Wraps the tensors, so that reading a value that the state's type would round raises."""

    def read_region(name: str, dtype: np.dtype, region: Region) -> np.ndarray:
        stored = np.asarray(tensors[name].read_region(region), tensors[name].dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            cast = stored.astype(dtype)
            lost = (cast.astype(stored.dtype) != stored) & (stored == stored)  # NaN stays NaN
        if lost.any():
            raise ValueError(
                f"Restoring {step.name} would round {name!r} from {stored.dtype} to {dtype}. "
                f"Build it in the type that it had, as with param_dtype='{stored.dtype}', or pass "
                "allow_changes=['param_dtype'] to round it."
            )
        return cast

    return tensors | {
        entry.name: dataclasses.replace(
            tensor, dtype=dtype, read_region=functools.partial(read_region, entry.name, dtype)
        )
        for entry in state.entries
        if (tensor := tensors.get(entry.name))
        and not np.can_cast(tensor.dtype, dtype := entry.array.dtype)
    }


def _check_quantized_alike(state: TrainState, step: StoredStep, what: str) -> None:
    for prefix, model in state.models.items():
        saved = step.manifest.get("settings", {}).get(prefix, {}).get("quantize")
        if saved != (now := method_of(model)):
            raise ValueError(
                f"{what} was saved with quantize={saved!r}, but the {prefix} has {now!r}. Load it "
                "as it was. To move adapters between the two, use js.save_lora and js.load_lora."
            )


def _requested_tensors(state: TrainState, step: StoredStep) -> dict[str, Tensor]:
    """Returns the tensors of the models and optimizers in `state`. The step may hold others."""

    def prefix_of(name: str) -> str:
        words = name.split(".")
        return ".".join(words[: 2 if words[0] in ("models", "optimizers") else 1])

    wanted = {*state.models, *state.optimizers}
    stored = {*map(prefix_of, step.tensors), *step.manifest.get("settings", ())}
    if absent := sorted(wanted - stored):
        raise ValueError(
            f"There is no {some(absent)} in {step.name}, which holds {some(sorted(stored))}. Pass "
            "what was saved in a dict in a dict, under the same name, and what was saved alone, "
            "alone."
        )
    return {name: tensor for name, tensor in step.tensors.items() if prefix_of(name) in wanted}


def _is_dropout_or_counter(name: str, tensor: Tensor) -> bool:
    is_dropout = name.endswith(".state") and (tensor.shape, tensor.dtype) == ((6,), np.uint32)
    return is_dropout or (name.startswith("optimizer") and _is_counter(name, tensor))


def _is_counter(name: str, tensor: Tensor) -> bool:
    return name.endswith((".count", ".step", ".gradient_step")) and tensor.shape == ()


def _new_counters(prefix: str, missing: set[str], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns a counter for each new schedule: the optimizer's other counters, if they agree."""
    wanted = [name for name in missing if name.startswith(f"{prefix}.") and name.endswith(".count")]
    stored = [t for n, t in tensors.items() if n.startswith(f"{prefix}.") and _is_counter(n, t)]
    agree = wanted and len({int(tensor.read()) for tensor in stored}) == 1
    return dict.fromkeys(wanted, stored[0]) if agree else {}
