"""A user's own logits processors, which run inside the compiled loop."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxshard.core.trees import hide_static, show_static
from jaxshard.generation.options import listed

_CURE = "Write it in JAX, as a function of (input_ids, scores) that returns the new scores."


@dataclasses.dataclass(frozen=True)
class _Code:
    """Compared by what it computes. By identity, a lambda written in a loop would compile at every
    call, and a function whose variables have changed would go on with their old values."""

    lowered: str
    calls_back: Any  # Python callbacks look alike when lowered, so those go by identity too
    structure: Any = dataclasses.field(compare=False)


class Processors(NamedTuple):
    code: _Code
    arrays: list[Any]  # of processors that are pytrees, such as a `jax.tree_util.Partial`

    @classmethod
    def of(cls, given: Any, rows: int, length: int, vocab_size: int) -> "Processors | None":
        if not (functions := listed(given)):
            return None
        for function in functions:
            _check(function)
        arrays, structure = jax.tree.flatten(hide_static(functions))
        history = jax.ShapeDtypeStruct((rows, length), jnp.int32)
        scores = jax.ShapeDtypeStruct((rows, vocab_size), jnp.float32)
        try:
            text = (
                jax.jit(lambda *a: _apply(structure, *a)).lower(arrays, history, scores).as_text()
            )
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise TypeError(
                f"logits_processor runs under jit, so it cannot branch on values or use NumPy on "
                f"them. {_CURE}"
            ) from error
        return cls(_Code(text, structure if "callback" in text else None, structure), arrays)

    def __call__(self, history: jax.Array, scores: jax.Array) -> jax.Array:
        return _apply(self.code.structure, self.arrays, history, scores)


def _check(function: Any) -> None:
    name = getattr(function, "__name__", type(function).__name__)
    if type(function).__module__.startswith("transformers."):
        raise TypeError(f"The logits_processor {name} is written for PyTorch. {_CURE}")
    try:
        inspect.signature(function).bind("input_ids", "scores")
    except TypeError as error:
        raise TypeError(f"The logits_processor {name} cannot be called: {error}. {_CURE}") from None


def _apply(structure: Any, arrays: list[Any], history: jax.Array, scores: jax.Array) -> jax.Array:
    for function in show_static(jax.tree.unflatten(structure, arrays)):
        result = function(history, scores)
        if getattr(result, "shape", None) != scores.shape:
            raise ValueError(
                f"A logits_processor got scores of shape {scores.shape}, and returned "
                f"{getattr(result, 'shape', type(result).__name__)}. Return the same shape."
            )
        scores = jnp.asarray(result, scores.dtype)
    return scores
