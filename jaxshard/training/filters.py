"""Choosing the parameters to train and to decay, and checking that they can train."""

import dataclasses
import difflib
import fnmatch
import functools
from collections.abc import Callable

import jax
from flax import nnx
from flax.nnx.filterlib import Filter
from flax.typing import PathParts
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from jaxshard.core.param_spec import name_of, spec_of
from jaxshard.core.text import some
from jaxshard.core.trees import dotted, is_variable, named_variables
from jaxshard.layers.precision import is_16_bits, unasked_16_bits
from jaxshard.layers.quantized import Quantized
from jaxshard.models.base import PretrainedModel
from jaxshard.models.naming import WEIGHTS

# These decay even if `add_lora` adds them after the mask is made.
_LORA_MATRICES = ("adapter.down", "adapter.up", ".tokens.rows")


def select(*patterns: str) -> Callable[[PathParts, object], bool]:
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

    def __call__(self, path: PathParts, variable: object) -> bool:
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


def decay_mask(model: nnx.Module) -> Callable[[PyTree], PyTree]:
    """A `mask` for `optax.adamw` that decays matrices and spares norms and biases.

    It is a function of the parameters, so it serves whatever part of the model is trained.
    """
    decays = {
        path: len(spec_of(variable).shape) > 1 and path.rpartition(".")[2] != "bias"
        for path, variable in named_variables(nnx.state(model, WEIGHTS))
    }

    def mask(params: PyTree) -> PyTree:
        def should_decay(path: KeyPath, _: object) -> bool:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            return decays.get(name, name.endswith(_LORA_MATRICES))

        return jax.tree.map_with_path(should_decay, params, is_leaf=is_variable)

    return mask


def default_wrt(model: nnx.Module) -> Filter:
    """The adapters, if the model has any, and otherwise all its parameters."""
    if not nnx.state(model, nnx.LoRAParam):
        return nnx.Param
    parts = (part for _, part in nnx.iter_modules(model) if isinstance(part, PretrainedModel))
    pretrained = {id(variable) for part in parts for _, variable in named_variables(part)}
    others = named_variables(nnx.state(model, nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))))
    own = [path for path, variable in others if id(variable) not in pretrained]
    if pretrained and own:
        raise ValueError(
            f"The model has adapters, and weights of its own, {some(own, 2)}, which may or may not "
            "be meant to train. Pass wrt=nnx.LoRAParam for the adapters alone, or a filter such as "
            "(nnx.LoRAParam, nnx.PathContains('head')). Give the optimizer the same."
        )
    return nnx.LoRAParam


def check_trainable(model: nnx.Module, params: nnx.State, wrt: Filter) -> None:
    """Raises if `params` is empty, quantized, or in 16 bits only because its checkpoint was."""
    if not (arrays := jax.tree.leaves(params)):
        raise ValueError(f"wrt={wrt!r} matches no variable. js.state_dict(model) lists the names.")
    if nnx.filter_state(params, Quantized):
        raise ValueError(
            "wrt includes quantized weights, which cannot train. Call js.add_lora and train with "
            "wrt=nnx.LoRAParam, or load the model without quantize."
        )
    if not (narrow := {id(array) for array in arrays if is_16_bits(array)}):
        return
    for _, part in nnx.iter_modules(model):
        if isinstance(part, PretrainedModel) and part.origin.has_stored_dtype:
            for array in jax.tree.leaves(part):
                if id(array) in narrow:
                    raise unasked_16_bits(array.dtype)
