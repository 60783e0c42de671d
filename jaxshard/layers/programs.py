"""Compiling for inputs whose shapes keep changing, without keeping every program.

JAX keeps thousands. On a CPU each holds hundreds of memory maps, of which Linux allows a process
65,530, and beyond that the compiler aborts.
"""

import functools
from collections.abc import Callable, Hashable

import jax
from jaxtyping import PyTree

from jaxshard.core.capturing import is_captured
from jaxshard.core.trees import F, arrays_and_rest

KEPT = 32  # programs, the most recently used


def compiled_for(function: Callable[..., PyTree], *arguments: PyTree) -> Callable[..., PyTree]:
    """`function` with these arguments bound, of which only the arrays are traced.

    The result takes the remaining arguments, and donates the first of them. Their shapes do not
    count as another program, so bind something that changes when they do.
    """
    leaves, structure = arrays_and_rest(arguments)
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    return lambda *rest: _program(function, structure, shapes)(leaves, *rest)


def jit_recent(function: F) -> F:
    """`jit_arrays` for positional arguments, whose programs are among the few that are kept."""

    @functools.wraps(function)
    def call(*arguments: PyTree) -> PyTree:
        if is_captured(*arguments):
            return function(*arguments)
        return compiled_for(function, *arguments)()

    return call  # type: ignore[return-value]


@functools.lru_cache(KEPT)
def _program(
    function: Callable[..., PyTree], structure: Callable[..., PyTree], shapes: Hashable
) -> Callable[..., PyTree]:
    """JAX's own caches hold `run` weakly, so its executable goes when it does."""

    def run(leaves: list[jax.Array], *rest: PyTree) -> PyTree:
        return function(*structure(leaves), *rest)

    run.__name__ = run.__qualname__ = function.__name__
    return jax.jit(run, donate_argnums=1)
