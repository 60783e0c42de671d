"""Support for `nnx.capture`. It records on the modules themselves, so none may run as a copy."""

from typing import Any

import jax
from flax import nnx
from jaxtyping import PyTree


class SowsActivations(nnx.Module):
    """Keeps out of a capture what jit could not return, and the parts that getters return."""

    def sow(self, variable_type: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> bool:
        leaves = jax.tree.leaves(value, lambda node: isinstance(node, nnx.Module))
        if is_captured(self) and (
            not leaves or any(isinstance(x, nnx.Module | str) for x in leaves)
        ):
            return False
        return super().sow(variable_type, name, value, *args, **kwargs)


def is_captured(*values: object) -> bool:
    """Whether one of them is a module inside a call that `nnx.capture` wraps."""
    return any(hasattr(value, "__captures__") for value in values)


def check_not_captured(model: PyTree, what: str, cure: str) -> None:
    if is_captured(model):
        for _, module in list(nnx.iter_modules(model)):  # Flax would leave them so after an error
            if is_captured(module):
                delattr(module, "__captures__")
        raise ValueError(f"{what} runs a copy of the model, which nnx.capture cannot see. {cure}")
