"""Weight tables: the two-way map between Hugging Face's tensors and a model's parameters.

A table maps the name of a transformers module or tensor to the path of ours. The longest path that
fits applies, and what follows it is kept. `{}` stands for a number in a list or a layer stack.
Each parameter is labelled with its entry. Gradients and optimizer state
inherit the label, so they too can be read under Hugging Face's names.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flax import nnx

from jaxshard.text import ShownBriefly
from jaxshard.trees import metadata, named_variables

WeightTable = Mapping[str, str]

_LEAF_NAMES = dict.fromkeys(("kernel", "embedding", "scale"), "weight")


class Buffer(nnx.Variable):
    """A tensor that checkpoints hold and that is not trained by default."""


WEIGHTS = (nnx.Param, Buffer)


class InputsFirst(str):
    """The path of a linear layer that is stored `[inputs, outputs]`, unlike `torch.nn.Linear`."""


@dataclasses.dataclass(frozen=True, repr=False)
class Stored(ShownBriefly):
    """How one parameter lies in a checkpoint."""

    names: tuple[str, ...]  # one for each layer
    transposed: bool
    all_names: frozenset[str] = frozenset()  # of the whole model, so that a filter can be checked

    def __repr__(self) -> str:
        return self.names[0] + (", ..." if len(self.names) > 1 else "")


def label_weights(model: nnx.Module, table: WeightTable) -> None:
    """Gives every weight its name in a checkpoint. End a model's `__init__` with it.

    The table maps a transformers module's or tensor's name to the path of ours, with `{}` for a
    layer's number. Entries for parts that this model lacks are passed over.
    """
    entries = {str(path): (name, path) for name, path in table.items()}
    labels = []
    for path, variable in named_variables(nnx.state(model, WEIGHTS)):
        layers = layers_of(variable)
        parts = _with_layer_gap(path, variable).split(".") if layers else path.split(".")
        numbers = [part for part in parts if part.isdecimal() or part == "{}"]
        parts = ["{}" if part.isdecimal() else part for part in parts]
        ends = [end for end in range(len(parts) + 1) if ".".join(parts[:end]) in entries]
        if not ends:
            raise ValueError(
                f"The weight table of {type(model).__name__} has no entry for {path!r}. Add one "
                f"from its name in a checkpoint to {'.'.join(parts[:-1] or parts)!r}."
            )
        end = ends[-1]
        (name, entry), rest = entries[".".join(parts[:end])], parts[end:]
        name = ".".join([name, *rest[:-1], *(_LEAF_NAMES.get(leaf, leaf) for leaf in rest[-1:])])
        transposed = parts[-1] == "kernel" and not isinstance(entry, InputsFirst)
        labels.append(
            (variable, tuple(map(name.format(*numbers).format, layers or [0])), transposed)
        )
    for variable, names, transposed in labels:
        variable.set_metadata(stored=Stored(names, transposed))
    recatalogue(model)


def recatalogue(model: nnx.Module) -> None:
    """Tells every labelled weight the names that the model has now."""
    variables = [variable for _, variable in named_variables(model)]
    labelled = [(v, stored) for v in variables if (stored := metadata(v, "stored")) is not None]
    all_names = frozenset(name for _, stored in labelled for name in stored.names)
    for variable, stored in labelled:
        variable.set_metadata(stored=dataclasses.replace(stored, all_names=all_names))


def nested(table: WeightTable, name_prefix: str, path_prefix: str) -> dict[str, Any]:
    """A part's table, as seen from the model that holds it."""
    return {name_prefix + name: type(path)(path_prefix + path) for name, path in table.items()}


def stored_as(path: str, variable: nnx.Variable) -> Stored:
    """A variable's label. One outside any table goes by its path, with the layer number in it."""
    if (stored := metadata(variable, "stored")) is not None:
        return stored
    layers = layers_of(variable)
    names = tuple(map(_with_layer_gap(path, variable).format, layers)) if layers else (path,)
    return Stored(names, transposed=False)


def layers_of(variable: nnx.Variable) -> list[int]:
    """The layers that a stacked variable holds, in order; none for another variable."""
    return sorted(layer for layer in metadata(variable, "slots", ()) if layer >= 0)


def _with_layer_gap(path: str, variable: nnx.Variable) -> str:
    """A stacked variable's path with `{}` for its layer, in place of any place in a list."""
    inside = metadata(variable, "path_in_layer")
    stack = path.removesuffix(inside).rstrip(".0123456789")
    return f"{stack}.{{}}.{inside}"
