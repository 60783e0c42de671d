"""Keeping an optimizer's state in the host's memory."""

from typing import Any

import jax
import optax
from jaxtyping import PyTree

from jaxshard.core.param_spec import spec_of
from jaxshard.core.trees import is_traced, is_variable
from jaxshard.kernels.pallas import Shaped


def offload(transformation: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """The same optimizer, with its state's matrices in pinned host memory between updates.

    Each update brings them to the device and back, which takes time but changes no result.
    Put it outside `optax.MultiSteps` and `optax.apply_if_finite`, which compute with the state.
    """
    inner = optax.with_extra_args_support(transformation)

    def init(params: PyTree) -> PyTree:
        if any(map(is_traced, jax.tree.leaves(params))):
            return _moved(inner.init(params), jax.memory.Space.Host)
        # Under jit, so that the device never holds it all.
        return jax.jit(inner.init, out_shardings=_shardings(inner, params))(params)

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> PyTree:
        updates, state = inner.update(
            updates, _moved(state, jax.memory.Space.Device), params, **extra
        )
        return updates, _moved(state, jax.memory.Space.Host)

    return optax.GradientTransformationExtraArgs(init, update)


def _moved(state: PyTree, space: Any) -> PyTree:
    return jax.tree.map(lambda x: jax.device_put(x, space) if is_offloaded(x) else x, state)


def _shardings(transformation: optax.GradientTransformation, params: PyTree) -> PyTree:
    """Where the state goes: split like its parameter if it has that one's shape, or else whole."""

    def kind(node: PyTree) -> tuple:
        return spec_of(node) if is_variable(node) else None, node.shape

    nodes = jax.tree.leaves(params, is_variable)
    like = {
        kind(node): node[...].sharding if is_variable(node) else node.sharding for node in nodes
    }
    whole = next(iter(like.values()))
    if isinstance(whole, jax.NamedSharding):
        whole = whole.update(spec=jax.P())

    state = jax.eval_shape(transformation.init, params)
    return jax.tree.map(lambda x: resting(like.get(kind(x), whole), x), state, is_leaf=is_variable)


def is_offloaded(array: Shaped) -> bool:
    """Counters and vectors are too small to be worth a copy each."""
    return len(array.shape) > 1


def resting(sharding: jax.sharding.Sharding, array: Shaped) -> jax.sharding.Sharding:
    """The sharding of an array of the state between updates."""
    return sharding.with_memory_kind("pinned_host") if is_offloaded(array) else sharding
