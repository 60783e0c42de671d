"""Running layers: one after another, or with those that are alike stacked and scanned.

Stacking happens inside a step. A slot is a layer whose arrays have leading axes, and a table of
numbers of that shape says which layer lies where, or -1 for none.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool

from jaxshard.core.annotations import Hidden
from jaxshard.core.capturing import is_captured
from jaxshard.core.param_spec import TRAINED, is_trained, spec_of, update_spec
from jaxshard.core.trees import hide_static, is_variable, show_static
from jaxshard.layers import dropout
from jaxshard.layers.contract import LayerResult, Sums, own_state
from jaxshard.layers.remat import Policy
from jaxshard.sharding.layout import Layout

T = TypeVar("T")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # what every layer is called with
PerLayer = Mapping[str, Sequence[float]]


class Slot(NamedTuple):
    layer: nnx.Module
    arguments: dict[str, Any]  # its own
    filled: Bool[Array, "..."] | None = None


Run = list[Slot]  # slots that follow each other; in a scan, its body


class Gathered(NamedTuple):
    """What a slot leaves besides its activations."""

    layer_input: Hidden | None
    extra: Any
    state: nnx.State


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """How slots run."""

    layout: Layout
    policy: Policy | None
    scanned: bool
    keeps_inputs: bool = False


def run_slots(
    runs: list[Run], hidden: Hidden, arguments: Arguments, run_config: RunConfig
) -> tuple[Hidden, Sums, list[Gathered]]:
    gathered: list[Gathered] = []
    total = Sums()
    if run_config.scanned:
        unrolled = dataclasses.replace(run_config, scanned=False)

        def step(hidden: Hidden, run: Run) -> tuple[Hidden, Any]:
            hidden, *results = run_slots([run], hidden, arguments, unrolled)
            return hidden, results

        for run in runs:
            hidden, results = jax.lax.scan(step, hidden, run)
            total = total.plus(jax.tree.map(lambda each: each.sum(0), results[0]))
            gathered += results[1]
        return hidden, total, gathered
    apply, shared = _applier(run_config.layout, run_config.policy), hide_static(arguments)
    for slot in itertools.chain(*runs):
        state: nnx.State
        if is_captured(slot.layer):
            result, state = (
                _like(hidden, _bound(slot.layer, slot, hidden, arguments)()),
                nnx.State({}),
            )
        else:
            result, state = apply(slot, hidden, shared)
        gathered.append(Gathered(hidden if run_config.keeps_inputs else None, result.extra, state))
        hidden, total = result.hidden, total.plus(result.sums)
    return hidden, total, gathered


def _bound(layer: Any, slot: Slot, hidden: Hidden, arguments: Arguments) -> Callable[[], Any]:
    """The layer's call, which adds no frame to a traceback."""
    return functools.partial(layer, hidden, *arguments[0], **arguments[1], **slot.arguments)


def _like(hidden: Hidden, returned: Any) -> LayerResult:
    result = LayerResult.of(returned)
    return result._replace(hidden=result.hidden.astype(hidden.dtype))


@functools.lru_cache(maxsize=64)
def _applier(layout: Layout, policy: Policy | None) -> Any:
    """One jitted function for all layers, so that those which are alike are traced once."""

    def block(slot: Slot, hidden: Hidden, arguments: Arguments) -> tuple[LayerResult, nnx.State]:
        with jax.named_scope("block"):
            layer = dropout.forked(layout.pin_variables(slot.layer))
            output, extra, sums = _like(
                hidden, _bound(layer, slot, hidden, show_static(arguments))()
            )
        if (filled := slot.filled) is not None:
            output = jnp.where(filled, output, hidden)
            sums = jax.tree.map(lambda each: jnp.where(filled, each, 0), sums)
        return LayerResult(output, extra, sums), own_state(layer)

    return jax.jit(block if policy is None else jax.checkpoint(block, policy=policy))


def arrange(
    layers: Sequence[nnx.Module], repeats: np.ndarray, period: int, scanned: bool
) -> list[list[np.ndarray]]:
    """The numbers of each run's slots. `repeats` numbers groups of `period` layers, in order.

    Its axes before the last are side by side, like a pipeline's stages. Where layers side by side
    are unlike, each kind gets a slot. A scan takes the runs that are alike, along a last axis.
    """
    known: dict[Any, int] = {}
    kinds = np.array([known.setdefault(_kind(layer), len(known)) for layer in layers] + [-1])
    runs = []
    for column in np.moveaxis(repeats, -1, 0):
        members = (np.where(column < 0, -1, column * period + member) for member in range(period))
        runs.append(
            [
                np.where(kinds[n] == kind, n, -1)
                for n in members
                for kind in np.unique(kinds[n[n >= 0]])
            ]
        )
    if not scanned:
        return runs
    groups = itertools.groupby(runs, lambda run: [kinds[numbers.max()] for numbers in run])
    return [[np.stack(alike, -1) for alike in zip(*group, strict=True)] for _, group in groups]


def _kind(layer: nnx.Module) -> Any:
    """Equal for layers that compute the same function of their arrays."""
    _, structure = jax.tree.flatten(layer, is_leaf=is_variable)
    return structure, tuple((array.shape, array.dtype) for array in jax.tree.leaves(layer))


def stacked(
    layers: Sequence[nnx.Module], per_layer: PerLayer, numbers: np.ndarray, layout: Layout
) -> Slot:
    """The layers that `numbers` names, as one. On a pipeline its first axis is the stages."""

    def stack(*nodes: Any) -> Any:
        first = nodes[0]
        arrays = [node.get_value() if is_variable(node) else node for node in nodes]
        blank = jax.lax.stop_gradient(arrays[0])  # real values, since zeros might give NaN
        held = iter(arrays)
        whole = jnp.stack([blank if number < 0 else next(held) for number in numbers.flat])
        whole = whole.reshape(*numbers.shape, *blank.shape)
        if not is_variable(first):
            return whole
        slot = first.replace(layout.to_stages(whole, spec_of(first), numbers.ndim))
        update_spec(slot, over_stages=False, trimmed=False)
        if any(is_trained((), node) for node in nodes):
            slot.set_metadata(TRAINED, True)
        return slot

    layer = jax.tree.map(stack, *(layers[n] for n in numbers.flat if n >= 0), is_leaf=is_variable)
    own = {name: jnp.array(values)[numbers] for name, values in per_layer.items()}
    return Slot(layer, own, jnp.array(numbers >= 0) if (numbers < 0).any() else None)


def by_layer(numbers: list[list[np.ndarray]], by_slot: Sequence[T]) -> list[T]:
    """Undoes `stacked`, for a pytree of each slot."""
    found = {
        number: jax.tree.map(lambda array, index=index: array[index], tree)
        for table, tree in zip(itertools.chain(*numbers), by_slot, strict=True)
        for index, number in np.ndenumerate(table)
        if number >= 0
    }
    return [found[number] for number in range(len(found))]
