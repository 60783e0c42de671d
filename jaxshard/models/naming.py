"""Weight tables: the two-way map between Hugging Face's tensors and a model's parameters.

A table maps the name of a transformers module to the path of ours; `{}` stands for the number of
a layer in a stack. Each parameter is labelled with its entry. Gradients and optimizer state
inherit the label, so they too can be read under Hugging Face's names.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flax import nnx

from jaxshard.trees import metadata, named_variables

WeightTable = Mapping[str, str]

_LEAF_NAMES = {"kernel": "weight", "embedding": "weight", "scale": "weight", "bias": "bias"}


class InputsFirst(str):
    """The path of a linear layer that is stored `[inputs, outputs]`, unlike `torch.nn.Linear`."""


@dataclasses.dataclass(frozen=True, repr=False)
class Stored:
    """How one parameter lies in a checkpoint."""

    names: tuple[str, ...]  # one for each layer
    transposed: bool
    all_names: frozenset[str] = frozenset()  # of the whole model, so that a filter can be checked

    def __repr__(self) -> str:
        return self.names[0] + (", ..." if len(self.names) > 1 else "")


def label_weights(model: nnx.Module, table: WeightTable) -> None:
    """Labels every parameter. Entries for parts that this model lacks are passed over."""
    entries = {str(path): (name, path) for name, path in table.items()}
    labels = []
    for path, variable in named_variables(nnx.state(model, nnx.Param)):
        module, _, leaf = path.rpartition(".")
        if path in entries:
            name, transposed = entries[path][0], False
        else:
            name = f"{entries[module][0]}.{_LEAF_NAMES[leaf]}"
            transposed = leaf == "kernel" and not isinstance(entries[module][1], InputsFirst)
        layers = max(metadata(variable, "slots", (0,))) + 1
        labels.append((variable, tuple(map(name.format, range(layers))), transposed))
    all_names = frozenset(name for _, names, _ in labels for name in names)
    for variable, names, transposed in labels:
        variable.set_metadata(stored=Stored(names, transposed, all_names))


def nested(table: WeightTable, name_prefix: str, path_prefix: str) -> dict[str, Any]:
    """A part's table, as seen from the model that holds it."""
    return {name_prefix + name: type(path)(path_prefix + path) for name, path in table.items()}


def stored_as(path: str, variable: nnx.Variable) -> Stored:
    """A variable's label. One outside any table goes by its path, with the layer number in it."""
    if (stored := metadata(variable, "stored")) is not None:
        return stored
    slots, stack = metadata(variable, "slots"), ".layers."
    if slots is None:
        return Stored((path,), transposed=False)
    before, _, after = f".{path}".rpartition(stack)
    names = (f"{before}{stack}{layer}.{after}"[1:] for layer in range(max(slots) + 1))
    return Stored(tuple(names), transposed=False)
