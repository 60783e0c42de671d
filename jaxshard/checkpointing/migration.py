"""Converts optimizer state that was saved for parameters of another shape in memory.

That is either another padding, or an earlier release, which held all of a stack's layers in one
array. It stored weights, and optimizer state of their shape, layer by layer as now. Other optimizer
state was stored whole, under the first layer's name.
"""

import collections
import re
import warnings
from collections.abc import Callable

import numpy as np
from flax import nnx

from jaxshard.checkpointing.state import Entry
from jaxshard.core.param_spec import spec_of, without_numbers
from jaxshard.core.tensors import Tensor

# A manifest's `bound_to`: the parameter's shape in memory, and the layer in each row of a stack.
Bound = list[list[int]] | None
Reader = Callable[[], np.ndarray]

_ADAFACTOR = re.compile(r"\.(v_row|v_col|v)\.")
_MUON = re.compile(r"\.inner_states\.(muon|adam)\..*?\.([mn]u)\.")


class Migration:
    """Edits a step's `tensors` and their `bounds` in place, to fit the entries being restored."""

    def __init__(self, tensors: dict[str, Tensor], bounds: dict[str, Bound]) -> None:
        self.tensors, self.bounds = tensors, bounds
        self.stored, self.old_bounds = {**tensors}, {**bounds}  # as they were before any edit
        self.across_layers = collections.defaultdict(list)
        for name in tensors:
            self.across_layers[without_numbers(name)].append(name)

    def apply(self, entries: dict[str, Entry], what: str) -> None:
        for name, entry in entries.items():
            shape = entry.spec.stored_shape
            tensor = self.stored.get(name)
            if tensor and tensor.shape == shape and self.old_bounds[name] == entry.bound_to:
                continue
            if entry.parameter is not None and (read := self._converter(entry, entry.parameter)):
                self.tensors[name] = _computed(shape, (tensor or entry.array).dtype, read)
                self.bounds[name] = entry.bound_to
        self._swap_muon_branches(entries, what)
        # Stacking filled the layers that a PEFT folder left out with adapters of zeros. Drop them.
        for name in [name for name in self.stored if ".lora_A." in name and name not in entries]:
            if name.startswith("model") and not self.stored[name].read().any():
                module = re.sub(r"^(model|models\.[^.]+)\.|A\.weight$", "", name)
                for key in [key for key in self.tensors if f".{module}" in key]:
                    del self.tensors[key]

    def _source(self, name: str, layer: int | None) -> tuple[str, int | None] | None:
        """Returns the stored tensor that contains this one, and the layer's row there, if any."""
        for source in self.across_layers[without_numbers(name)]:
            slots = (self.old_bounds[source] or [[], []])[1]
            if source == name and not slots:
                return source, None
            numbers = set(zip(source.split("."), name.split("."), strict=True))
            if layer in slots and all(a == b or b == str(layer) for a, b in numbers):
                return source, slots.index(layer)
        return None

    def _converter(self, entry: Entry, parameter: nnx.Variable) -> Reader | None:
        """Returns a function that computes the entry from what is stored, if that is possible."""
        name, layer, shape = entry.name, entry.layer, entry.spec.stored_shape
        if entry.array.size == 1 and _ADAFACTOR.search(name):
            return lambda: np.zeros(shape, entry.array.dtype)  # Adafactor's unused fields
        if _ADAFACTOR.search(name) and (squares := self._mean_squares(entry, parameter)):
            return lambda: _factored(squares(), entry, parameter.shape)
        source, slot = self._source(name, layer) or ("", None)
        if slot is not None:  # such as L-BFGS's, which has one more axis in front
            whole, axes = self.stored[source], len((self.old_bounds[source] or [[]])[0])
            return lambda: whole.read().take(slot, max(len(whole.shape) - axes, 0)).reshape(shape)
        others = self.across_layers[without_numbers(name)]
        if layer is not None and shape == () and others:  # one number served the whole stack
            return self.stored[others[0]].read
        return None

    def _mean_squares(self, entry: Entry, parameter: nnx.Variable) -> Reader | None:
        """Rebuilds Adafactor's second moment of one layer, from its factors if it has any."""
        row, whole = (_ADAFACTOR.sub(field, entry.name, 1) for field in (".v_row.", ".v."))
        spec, found = spec_of(parameter), self._source(row, entry.layer)
        if found is None or (bound := self.old_bounds[found[0]]) is None:
            if (full := self.stored.get(whole)) is None or full.shape == (1,):
                return None
            return lambda: full.read().T if spec.transposed else full.read()
        source, slot = found

        def read() -> np.ndarray:
            second, largest = np.argsort(bound[0])[-2:]
            rows = np.expand_dims(self.stored[source].read(), largest)
            columns = self.stored[_ADAFACTOR.sub(".v_col.", source, 1)].read()
            shares = rows / np.maximum(rows.mean(second, keepdims=True), 1e-37)
            factors = np.broadcast_arrays(shares, np.expand_dims(columns, second))
            product = np.multiply(*(f if slot is None else f[slot] for f in factors))
            product = product.reshape(*product.shape[: len(spec.shape) - 1], -1)
            return product[tuple(map(slice, spec.shape))]

        return read

    def _swap_muon_branches(self, entries: dict[str, Entry], what: str) -> None:
        """Muon took stacked vectors for matrices, and left the stacked matrices to Adam."""
        tensors = self.tensors
        left = {_MUON.sub(r".\2.", n): n for n in tensors if n not in entries and _MUON.search(n)}
        wanted = {n: _MUON.sub(".mu.", n) for n in entries if n not in tensors and _MUON.search(n)}
        if not wanted or not left.keys() >= set(wanted.values()):
            return
        for name, momentum in wanted.items():
            mu = tensors[left[momentum]]
            tensors[name] = mu if _MUON.sub(r".\2.", name) == momentum else _squared(mu)
        for name in left.values():
            del tensors[name]
        warnings.warn(
            f"{what} ran Muon on the layers' vectors and Adam on their matrices. It goes on the "
            "right way round with the same momenta, whose squares start the vectors' variances. "
            "Check the learning rate.",
            stacklevel=2,
        )


def _computed(shape: tuple[int, ...], dtype: np.dtype, read: Reader) -> Tensor:
    return Tensor(shape, dtype, lambda region: read()[region])


def _squared(tensor: Tensor) -> Tensor:
    return Tensor(tensor.shape, tensor.dtype, lambda region: tensor.read_region(region) ** 2)


def _factored(squares: np.ndarray, entry: Entry, shape: tuple[int, ...]) -> np.ndarray:
    """Returns Adafactor's `v`, `v_row` or `v_col` for a parameter with this shape in memory."""
    if ".v." in entry.name:
        return squares.T if entry.spec.transposed else squares
    squares = np.pad(squares, [(0, a - b) for a, b in zip(shape, squares.shape, strict=True)])
    return squares.mean(np.argsort(shape)[-1 if ".v_row." in entry.name else -2])
