"""Weight tables: the two-way map between Hugging Face's tensors and a model's parameters.

A table maps the name of a transformers module or tensor to the path of ours. The longest path that
fits applies, and what follows it is kept. `{}` stands for a number in a list or a layer stack.
Each parameter is labelled with its entry. Gradients and optimizer state
inherit the label, so they too can be read under Hugging Face's names.
"""

from collections.abc import Mapping

from flax import nnx

from jaxshard.core.param_spec import name_of, spec_of, update_spec, without_numbers
from jaxshard.core.trees import named_variables

WeightTable = Mapping[str, str]

_LEAF_NAMES = dict.fromkeys(("kernel", "embedding", "scale"), "weight")


class Buffer(nnx.Variable):
    """A tensor that checkpoints hold and that is not trained by default."""


WEIGHTS = (nnx.Param, Buffer)


class InputsFirst(str):
    """The path of a linear layer that is stored `[inputs, outputs]`, unlike `torch.nn.Linear`."""


def label_weights(model: nnx.Module, table: WeightTable) -> None:
    """Gives every weight its name in a checkpoint. End a model's `__init__` with it.

    The table maps a transformers module's or tensor's name to the path of ours, with `{}` for a
    layer's number. Entries for parts that this model lacks are passed over.
    """
    entries = {str(path): (name, path) for name, path in table.items()}
    labels = []
    for path, variable in named_variables(nnx.state(model, WEIGHTS)):
        parts = without_numbers(path).split(".")
        ends = [end for end in range(len(parts) + 1) if ".".join(parts[:end]) in entries]
        if not ends:
            raise ValueError(
                f"The weight table of {type(model).__name__} has no entry for {path!r}. Add one "
                f"from its name in a checkpoint to {'.'.join(parts[:-1] or parts)!r}."
            )
        (name, entry), rest = entries[".".join(parts[: ends[-1]])], parts[ends[-1] :]
        name = ".".join([name, *rest[:-1], *(_LEAF_NAMES.get(leaf, leaf) for leaf in rest[-1:])])
        transposed = parts[-1] == "kernel" and not isinstance(entry, InputsFirst)
        labels.append((variable, name, transposed))
    for variable, name, transposed in labels:
        update_spec(variable, name=name, wrapped_in=0, transposed=transposed)
    recatalogue(model)


def recatalogue(model: nnx.Module) -> None:
    """Tells every labelled weight the names that the model has now."""
    labelled = [(path, v) for path, v in named_variables(model) if spec_of(v).name is not None]
    all_names = frozenset(name_of(*each) for each in labelled)
    for _, variable in labelled:
        update_spec(variable, all_names=all_names)


def nested(table: WeightTable, name_prefix: str, path_prefix: str) -> dict[str, str]:
    """A part's table, as seen from the model that holds it."""
    return {name_prefix + name: type(path)(path_prefix + path) for name, path in table.items()}
