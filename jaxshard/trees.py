"""Pytrees that mix arrays with plain Python values, or that hold NNX variables."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from jaxshard.capturing import is_captured

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def inspected(function: Callable[[Any], Any], array: Any) -> Any:
    """`function(array)` in Python numbers, or None for an array that is being traced.

    An array that a jitted function closes over is not traced, but what is computed from it is.
    """
    if is_traced(array):
        return None
    with jax.ensure_compile_time_eval():
        return jax.tree.map(lambda result: np.asarray(result).tolist(), function(array))


def is_variable(value: Any) -> bool:
    return isinstance(value, nnx.Variable)


def is_module(value: Any) -> bool:
    return isinstance(value, nnx.Module)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Hidden:
    value: Any
    kind: type  # keeps 1, 1.0 and True apart in a compilation cache


@dataclasses.dataclass(frozen=True)
class Static:
    """One hashable leaf, for passing a whole pytree to `jit_arrays` untraced."""

    value: Any


def hide_static(tree: T) -> T:
    """Moves every leaf that is no array into the tree's structure, where JAX leaves it alone."""
    return jax.tree.map(lambda leaf: leaf if is_array(leaf) else _Hidden(leaf, type(leaf)), tree)


def show_static(tree: T) -> T:
    """Undoes `hide_static`."""
    return jax.tree.map(
        lambda node: node.value if isinstance(node, _Hidden) else node,
        tree,
        is_leaf=lambda node: isinstance(node, _Hidden),
    )


def jit_arrays(function: F) -> F:
    """`jax.jit` that traces the array arguments and treats all others as static.

    Modules arrive as copies, so what the function changes in them is lost, but under `nnx.capture`.
    """

    def run(arguments: Any) -> Any:
        args, kwargs = show_static(arguments)
        return function(*args, **kwargs)

    run.__name__ = run.__qualname__ = getattr(function, "__name__", "run")
    compiled = jax.jit(run)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_captured(*args):
            return function(*args, **kwargs)
        return compiled(hide_static((args, kwargs)))

    return call  # type: ignore[return-value]


def map_variables(function: Callable[[nnx.Variable], Any], tree: T) -> T:
    """A copy of `tree` in which each variable holds `function(variable)`."""
    return jax.tree.map(
        lambda node: node.replace(function(node)) if is_variable(node) else node,
        tree,
        is_leaf=is_variable,
    )


def eval_view(module: Any) -> Any:
    """The module in eval mode, over the same variables. The original keeps its own mode."""
    view = nnx.merge(*nnx.split(module))
    view.eval()
    return view


def named_variables(tree: Any) -> Iterator[tuple[str, nnx.Variable]]:
    """The variables of a module or state, each once, with their dotted paths."""
    state = tree if isinstance(tree, nnx.State) else nnx.state(tree)
    for path, variable in nnx.to_flat_state(state):
        if is_variable(variable):
            yield dotted(path), variable


def dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
