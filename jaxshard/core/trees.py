"""Pytrees that mix arrays with plain Python values, or that hold NNX variables."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jaxtyping import PyTree, PyTreeDef

from jaxshard.core.capturing import is_captured

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def inspected(function: Callable[[Any], Any], array: Any) -> Any:
    """`function(array)` in Python numbers, or None for an array that is being traced.

    An array that a jitted function closes over is not traced, but what is computed from it is.
    """
    if is_traced(array):
        return None
    with jax.ensure_compile_time_eval():
        return jax.tree.map(lambda result: np.asarray(result).tolist(), function(array))


def is_variable(value: object) -> bool:
    return isinstance(value, nnx.Variable)


def is_module(value: object) -> bool:
    return isinstance(value, nnx.Module)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Hidden:
    value: Hashable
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


def arrays_and_rest(tree: PyTree) -> tuple[list[jax.Array], Callable[[list[jax.Array]], PyTree]]:
    """The arrays, and a hashable function that puts others in their places.

    It walks the tree once, which for a large model costs as much as a GPU's work on it.
    """
    leaves, structure = jax.tree.flatten(tree)
    others = tuple(None if is_array(leaf) else _Hidden(leaf, type(leaf)) for leaf in leaves)
    arrays = [leaf for leaf, other in zip(leaves, others, strict=True) if other is None]
    return arrays, _Rest(structure, others)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Rest:
    structure: PyTreeDef
    others: tuple[_Hidden | None, ...]

    def __call__(self, arrays: list[jax.Array]) -> PyTree:
        held = iter(arrays)
        return self.structure.unflatten(next(held) if o is None else o.value for o in self.others)


def jit_arrays(function: F) -> F:
    """`jax.jit` that traces the array arguments and treats all others as static.

    Modules arrive as copies, so what the function changes in them is lost, but under `nnx.capture`.
    """

    def run(arrays: list[jax.Array], rest: _Rest) -> PyTree:
        args, kwargs = rest(arrays)
        return function(*args, **kwargs)

    run.__name__ = run.__qualname__ = getattr(function, "__name__", "run")
    compiled = jax.jit(run)

    @functools.wraps(function)
    def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if is_captured(*args):
            return function(*args, **kwargs)
        return compiled(*arrays_and_rest((args, kwargs)))

    return call  # type: ignore[return-value]


def map_variables(function: Callable[[nnx.Variable], PyTree], tree: T) -> T:
    """A copy of `tree` in which each variable holds `function(variable)`."""
    return jax.tree.map(
        lambda node: node.replace(function(node)) if is_variable(node) else node,
        tree,
        is_leaf=is_variable,
    )


def remade(function: Callable[[T], T], module: T) -> T:
    """`function(module)`, if that only sets plain attributes. The result is a copy.

    Flax is slow to copy and search a model, so the function runs once for each structure.
    """
    arrays, rest = arrays_and_rest(module)
    return _remade(function, rest, tuple((array.shape, array.dtype) for array in arrays))(arrays)


@functools.lru_cache(8)
def _remade(function: Callable[[T], T], rest: _Rest, shapes: tuple[PyTree, ...]) -> _Rest:
    arrays = [jax.ShapeDtypeStruct(*each) for each in shapes]
    return jax.eval_shape(lambda arrays: arrays_and_rest(function(rest(arrays)))[1], arrays)


def eval_view(module: Any) -> Any:
    """The module in eval mode, over the same variables. The original keeps its own mode."""
    view = nnx.merge(*nnx.split(module))
    view.eval()
    return view


def named_variables(tree: PyTree) -> Iterator[tuple[str, nnx.Variable]]:
    """The variables of a module or state, each once, with their dotted paths."""
    state = tree if isinstance(tree, nnx.State) else nnx.state(tree)
    for path, variable in nnx.to_flat_state(state):
        if is_variable(variable):
            yield dotted(path), variable


def dotted(path: tuple[Hashable, ...]) -> str:
    return ".".join(map(str, path))
