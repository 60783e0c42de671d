"""Optimizer state that was saved for arrays of other shapes.

Earlier releases held all of a stack's layers in one array. Weights, and state of their shape, were
stored layer by layer even then. The rest was stored whole, under the first layer's name.
"""

import collections
import re
import warnings
from collections.abc import Callable

import numpy as np

from jaxshard.checkpointing.state import Entry
from jaxshard.core.param_spec import spec_of, without_numbers
from jaxshard.io.formats.tensors import Tensor

Bound = list[list[int]] | None  # the parameter's shape in memory, and the layer in each slot

_ADAFACTOR = re.compile(r"\.(v_row|v_col|v)\.")
_MUON = re.compile(r"\.inner_states\.(muon|adam)\..*?\.([mn]u)\.")


class Migration:
    """Changes `tensors`, and their `bounds`, to suit the entries that are to take them."""

    def __init__(self, tensors: dict[str, Tensor], bounds: dict[str, Bound]) -> None:
        self.tensors, self.bounds, self.stored, self.was = tensors, bounds, {**tensors}, {**bounds}
        self.alike = collections.defaultdict(list)
        for name in tensors:
            self.alike[without_numbers(name)].append(name)

    def fit(self, ours: dict[str, Entry], what: str) -> None:
        for name, entry in ours.items():
            shape = entry.stored.stored_shape
            held = self.stored.get(name)
            fits = held is not None and held.shape == shape and self.was.get(name) == entry.bound_to
            if not fits and entry.parameter is not None and (read := self._reader(entry)):
                self.tensors[name] = _computed(shape, (held or entry.array).dtype, read)
                self.bounds[name] = entry.bound_to
        self._swap_muon_s_branches(ours, what)
        for name in [name for name in self.stored if ".lora_A." in name and name not in ours]:
            if name.startswith("model") and not self.stored[name].read().any():
                # Adapters of zeros filled the layers that a PEFT folder left out.
                module = re.sub(r"^(model|models\.[^.]+)\.|A\.weight$", "", name)
                for each in [each for each in self.tensors if f".{module}" in each]:
                    del self.tensors[each]

    def _source(self, name: str, layer: int | None) -> tuple[str, int | None] | None:
        """The stored tensor that has this one in it, and the layer's slot there."""
        for source in self.alike[without_numbers(name)]:
            slots = (self.was[source] or [[], []])[1]
            if source == name and not slots:
                return source, None
            numbers = set(zip(source.split("."), name.split("."), strict=True))
            if layer in slots and all(a == b or b == str(layer) for a, b in numbers):
                return source, slots.index(layer)
        return None

    def _reader(self, entry: Entry) -> Callable[[], np.ndarray] | None:
        name, layer, shape = entry.name, entry.layer, entry.stored.stored_shape
        if entry.array.size == 1 and _ADAFACTOR.search(name):
            return lambda: np.zeros(shape, entry.array.dtype)  # a placeholder
        if _ADAFACTOR.search(name) and (squares := self._mean_squares(entry)):
            return lambda: _factored(squares(), entry)
        source, slot = self._source(name, layer) or ("", None)
        if slot is not None:  # such as L-BFGS's, which has one more axis in front
            whole, axes = self.stored[source], len((self.was[source] or [[]])[0])
            return lambda: whole.read().take(slot, max(len(whole.shape) - axes, 0)).reshape(shape)
        others = self.alike[without_numbers(name)]
        if layer is not None and shape == () and others:  # one number served the whole stack
            return self.stored[others[0]].read
        return None

    def _mean_squares(self, entry: Entry) -> Callable[[], np.ndarray] | None:
        """Adafactor's estimate for one layer, from its rows and columns or as it was stored."""
        row, whole = (_ADAFACTOR.sub(field, entry.name, 1) for field in (".v_row.", ".v."))
        about, found = spec_of(entry.parameter), self._source(row, entry.layer)  # type: ignore[arg-type]
        if found is None or (bound := self.was[found[0]]) is None:
            if (full := self.stored.get(whole)) is None or full.shape == (1,):
                return None
            return lambda: full.read().T if about.transposed else full.read()
        source, slot = found

        def read() -> np.ndarray:
            second, largest = np.argsort(bound[0])[-2:]
            rows = np.expand_dims(self.stored[source].read(), largest)
            columns = self.stored[_ADAFACTOR.sub(".v_col.", source, 1)].read()
            shares = rows / np.maximum(rows.mean(second, keepdims=True), 1e-37)
            factors = np.broadcast_arrays(shares, np.expand_dims(columns, second))
            product = np.multiply(*(each if slot is None else each[slot] for each in factors))
            product = product.reshape(*product.shape[: len(about.shape) - 1], -1)
            return product[tuple(map(slice, about.shape))]

        return read

    def _swap_muon_s_branches(self, ours: dict[str, Entry], what: str) -> None:
        """Muon took stacked vectors for matrices, and gave the matrices to Adam."""
        tensors = self.tensors
        left = {_MUON.sub(r".\2.", n): n for n in tensors if n not in ours and _MUON.search(n)}
        wanted = {n: _MUON.sub(".mu.", n) for n in ours if n not in tensors and _MUON.search(n)}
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


def _computed(shape: tuple[int, ...], dtype: np.dtype, read: Callable[[], np.ndarray]) -> Tensor:
    return Tensor(shape, dtype, lambda region: read()[region])


def _squared(tensor: Tensor) -> Tensor:
    return Tensor(tensor.shape, tensor.dtype, lambda region: tensor.read_region(region) ** 2)


def _factored(squares: np.ndarray, entry: Entry) -> np.ndarray:
    """Adafactor's `v`, `v_row` or `v_col` for a parameter as it now lies in memory."""
    if ".v." in entry.name:
        return squares.T if entry.stored.about.transposed else squares
    shape = entry.parameter.shape  # type: ignore[union-attr]
    squares = np.pad(squares, [(0, a - b) for a, b in zip(shape, squares.shape, strict=True)])
    return squares.mean(np.argsort(shape)[-1 if ".v_row." in entry.name else -2])
