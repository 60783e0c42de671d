"""Compiling for inputs whose shapes keep changing, without keeping every program.

JAX keeps thousands. On a CPU each holds hundreds of memory maps, of which Linux allows a process
65,530, and beyond that the compiler aborts.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
from jaxtyping import PyTree

from jaxshard.core.capturing import is_captured
from jaxshard.core.garbage import collector_paused
from jaxshard.core.trees import F, arrays_and_rest

KEPT = 32  # programs, the most recently used


@dataclasses.dataclass
class _Program:
    jitted: jax.stages.Wrapped
    is_new: bool = True  # it has not been called, nor handed to a thread
    compiling: Future | None = None


@dataclasses.dataclass
class BoundProgram:
    """What `compiled_for` returns."""

    program: _Program
    leaves: list[jax.Array]

    def __call__(self, *rest: PyTree) -> PyTree:
        program = self.program
        if (compiling := program.compiling) and not compiling.cancel():
            compiling.exception()  # waits; after a failure, the call below raises it again
        program.is_new, program.compiling = False, None
        return program.jitted(self.leaves, *rest)

    def compile_ahead(self, threads: ThreadPoolExecutor, *rest: PyTree) -> None:
        """Starts to compile for a later call with such arguments, unless that has been done."""
        program = self.program
        if program.is_new:
            # It is traced here, since another thread has none of this one's JAX settings.
            with collector_paused():
                lowered = program.jitted.lower(self.leaves, *rest)
            program.is_new, program.compiling = False, threads.submit(lowered.compile)


def compiled_for(function: Callable[..., PyTree], *arguments: PyTree) -> BoundProgram:
    """`function` with these arguments bound, of which only the arrays are traced.

    The result takes the remaining arguments, and donates the first of them. Their shapes do not
    count as another program, so bind something that changes when they do.
    """
    leaves, structure = arrays_and_rest(arguments)
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    return BoundProgram(_program(function, structure, shapes), leaves)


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
) -> _Program:
    """JAX's own caches hold `run` weakly, so its executable goes when it does."""

    def run(leaves: list[jax.Array], *rest: PyTree) -> PyTree:
        return function(*structure(leaves), *rest)

    run.__name__ = run.__qualname__ = function.__name__
    return _Program(jax.jit(run, donate_argnums=1))
