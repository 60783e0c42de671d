"""Finding the checkpoint that an adapter was trained on, by comparing it with the frozen weights.

No flag could do this: training, merging and edits in place all leave none.
"""

import dataclasses
import functools
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Literal

from jaxshard.core.text import some
from jaxshard.io import configs
from jaxshard.io.formats.tensors import Tensor
from jaxshard.io.load import abstract_model
from jaxshard.io.matching import match_overridden, rounded, stored_dtype
from jaxshard.io.parameters import QuantizedParameter, StoredParameter, stored_parameters
from jaxshard.io.quantizing import encoded
from jaxshard.io.source import Source, holds_model
from jaxshard.layers.quantized import method_of, unquantized
from jaxshard.models.base import PretrainedModel
from jaxshard.models.provenance import Provenance
from jaxshard.models.registry import CLASSES, architecture_of
from jaxshard.sharding.processes import ProcessGroup

_CURE = (
    "Save the base with js.save_pretrained(js.without_lora(model), 'base'), and call js.save_lora "
    "again. If a checkpoint of it exists, pass that as base=...; with base=False the adapter "
    "names none, and only js.load_lora opens it."
)


def find_base(
    model: PretrainedModel,
    frozen: Collection[str],
    folder: Path,
    base: str | os.PathLike | Literal[False] | None,
) -> Source | None:
    """A checkpoint that holds the `frozen` weights. Its `provenance` says how to load it so.

    A model in the adapter's own `folder` must be it, since transformers adds the adapter to that.
    Every process must call this.
    """
    own = dataclasses.replace(model.origin.provenance, quantize=method_of(model))
    team, troubles = ProcessGroup(), list[str]()
    beside = team.first(lambda: holds_model(folder))
    if (named := folder if beside else base) is False:
        return None
    if named is None:
        candidates = [own] * (own.name is not None) + [Provenance(n) for n in own.exports[::-1]]
    else:  # the source in another place, or a saved copy of the model
        moved = dataclasses.replace(own, name=os.fspath(named), revision=None, subfolder=None)
        candidates = [moved, Provenance(moved.name)]
    for candidate in candidates:
        try:
            return _checked(model, frozen, candidate, team, is_cached=named is None)
        except (ValueError, OSError) as error:
            troubles.append(f"{candidate.name} is not it: {error}")
    if beside:
        raise FileExistsError(
            f"{folder} holds a model that is not this adapter's base, such as the merged one, and "
            f"transformers would add the adapter to it. Save it elsewhere, as in {folder}/adapter."
        )
    cause = troubles[0] if troubles else "Its weights came from no checkpoint."
    raise ValueError(
        "The adapter's base model exists only in memory, as after merge_lora, from_config or "
        f"training, so nothing was saved. {cause} {_CURE}"
    )


def _checked(
    model: PretrainedModel,
    frozen: Collection[str],
    how: Provenance,
    team: ProcessGroup,
    is_cached: bool,
) -> Source:
    opened = functools.cache(lambda: _opened(model, how, is_cached))
    team.each(lambda: bool(opened()))
    found, tensors, plain = opened()
    held = {parameter.name: parameter for parameter in stored_parameters(model)}
    if odd := sorted(({*frozen} - tensors.keys()) | (plain - held.keys())):
        raise ValueError(f"only one of the two has {some(odd, 2)}.")
    values = rounded(tensors, found.provenance.rounded_to, model.float32_parts)
    for name in frozen:
        if not isinstance(parameter := held[name], QuantizedParameter):
            pairs = [(parameter, values[name])]
        elif how.quantize:
            codes, scales = (
                StoredParameter(name, v) for v in (parameter.variable, parameter.scales)
            )
            pairs = list(zip((codes, scales), encoded(codes, scales, tensors[name]), strict=True))
        else:
            weight = unquantized(parameter.variable, parameter.scales, model.layout)
            pairs = [(StoredParameter(name, weight), values[name])]
        team.each(functools.partial(_check_same, name, pairs))
    return found


def _check_same(name: str, pairs: list[tuple[StoredParameter, Tensor]]) -> None:
    if not all(parameter.holds(tensor) for parameter, tensor in pairs):
        raise ValueError(f"its {name!r} differs.")


def _opened(
    model: PretrainedModel, how: Provenance, is_cached: bool
) -> tuple[Source, dict[str, Tensor], set[str]]:
    """The source, its tensors under every name of the model's, and the names that are no alias."""
    found = Source.reopen(how, local_files_only=is_cached)
    config = configs.build_config(found.config, how.overrides)
    configs.settle(config, lambda: found.tensors, found.config, how.overrides)
    plain = abstract_model(config, cls=CLASSES.get(architecture_of(model), type(model)))
    tensors = match_overridden(plain, found.tensors, how.overrides, how.ignore_tensors)
    stored, held = stored_dtype(tensors, model.float32_parts), model.param_dtype
    found.provenance = dataclasses.replace(
        how,
        name=found.provenance.name,
        revision=found.provenance.revision,
        overrides=configs.merged(how.overrides, configs.changes(plain.config, model.config)),
        rounded_to=held.name if held.itemsize == 2 and held != stored else how.rounded_to,
    )
    return found, tensors | dict(_aliases(plain, tensors)), {*tensors}


def _aliases(model: PretrainedModel, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """A head that adapters have untied is still the checkpoint's embedding."""
    return ((alias, tensors[own]) for alias, own in model.tied_names().items() if own in tensors)
