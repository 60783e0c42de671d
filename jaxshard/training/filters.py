"""Choosing parameters: which to train, and which to decay."""

import dataclasses
import difflib
import fnmatch
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxshard.core.param_spec import name_of, spec_of
from jaxshard.core.trees import dotted, is_variable, named_variables
from jaxshard.models.naming import WEIGHTS

_ADDED_SINCE = ("adapter.down", "adapter.up", ".tokens.rows")  # LoRA's matrices


def select(*patterns: str) -> Callable[[Any, Any], bool]:
    """A filter for `wrt`, from globs over Hugging Face's tensor names: `select("*.mlp.*")`.

    Using it raises if a pattern matches nothing.
    """
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError("select takes one or more globs, as in select('*.mlp.*', 'lm_head.*').")
    return _Selection(patterns)


@dataclasses.dataclass(frozen=True)
class _Selection:
    patterns: tuple[str, ...]

    def __repr__(self) -> str:
        return f"select({', '.join(map(repr, self.patterns))})"

    def __call__(self, path: tuple[Any, ...], variable: Any) -> bool:
        if not isinstance(variable, WEIGHTS):
            return False
        if all_names := spec_of(variable).all_names:
            _check_patterns(self.patterns, all_names)
        name = name_of(dotted(path), variable)
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.patterns)


@functools.lru_cache(maxsize=32)
def _check_patterns(patterns: tuple[str, ...], names: frozenset[str]) -> None:
    for pattern in patterns:
        if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            nearest = difflib.get_close_matches(pattern, sorted(names), cutoff=0)
            raise ValueError(
                f"The pattern {pattern!r} matches no tensor. It must match a whole name, such as "
                f"{', '.join(nearest)}."
            )


def decay_mask(model: nnx.Module) -> Callable[[Any], Any]:
    """A `mask` for `optax.adamw` that decays matrices and spares norms and biases.

    It is a function of the parameters, so it serves whatever part of the model is trained.
    """
    decays = {
        path: len(spec_of(variable).shape) > 1 and path.rpartition(".")[2] != "bias"
        for path, variable in named_variables(nnx.state(model, WEIGHTS))
    }

    def mask(params: Any) -> Any:
        def of(path: Any, _: Any) -> bool:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            return decays.get(name, name.endswith(_ADDED_SINCE))

        return jax.tree.map_with_path(of, params, is_leaf=is_variable)

    return mask
