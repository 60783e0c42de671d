"""A table of where a model's weights live."""

import collections
import dataclasses
import html
import math
from typing import Any, NamedTuple

from flax import nnx

from jaxshard.core.param_spec import without_numbers
from jaxshard.core.text import printable
from jaxshard.io.parameters import QuantizedParameter, StoredParameter, stored_parameters

_HEADINGS = ("parameter", "shape", "dtype", "partition", "bytes per device")


class Row(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of one array in memory, padded
    dtype: str  # or the way that it is quantised
    partition: tuple[Any, ...]
    bytes_per_device: int  # of all the arrays
    arrays: int = 1  # layers that are alike share a row


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """Prints as text, and shows as HTML in a notebook."""

    rows: tuple[Row, ...]
    parameters: int  # without padding

    @property
    def bytes_per_device(self) -> int:
        return sum(row.bytes_per_device for row in self.rows)

    def _cells(self) -> list[tuple[str, ...]]:
        def axes(entry: Any) -> str:
            return "+".join(entry) if isinstance(entry, tuple) else entry or "-"

        body = [
            (
                name,
                f"{arrays} x " * (arrays > 1) + str(shape),
                dtype,
                ", ".join(map(axes, split)) if any(split) else "replicated",
                f"{size:,}",
            )
            for name, shape, dtype, split, size, arrays in self.rows
        ]
        total = (f"{self.parameters:,} parameters", "", "", "", f"{self.bytes_per_device:,}")
        return [tuple(map(printable, cells)) for cells in (_HEADINGS, *body, total)]

    def __repr__(self) -> str:
        table = self._cells()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join(
            "  ".join([*map(str.ljust, cells[:-1], widths), cells[-1].rjust(widths[-1])])
            for cells in table
        )

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        head, *body, total = self._cells()
        rows = "".join(line("td", cells) for cells in body)
        return f"<table>{line('th', head)}{rows}{line('th', total)}</table>"


def summary(model: nnx.Module) -> Summary:
    """Each parameter's name, shape, partition over the mesh, and bytes on one device."""
    parameters = stored_parameters(model)
    alike = collections.defaultdict(list)
    for row in map(_row, parameters):
        alike[row._replace(name=without_numbers(row.name))].append(row.name.split("."))
    rows = []
    for row, names in alike.items():
        name = ".".join(
            same[0] if len(set(same)) == 1 else "*" for same in zip(*names, strict=True)
        )
        size = row.bytes_per_device * len(names)
        rows.append(row._replace(name=name, bytes_per_device=size, arrays=len(names)))
    return Summary(tuple(rows), sum(math.prod(each.stored_shape) for each in parameters))


def _row(parameter: StoredParameter) -> Row:
    array = parameter.variable.get_value()
    sharding = getattr(array, "sharding", None)
    spec = tuple(getattr(sharding, "spec", ()))
    partition = spec + (None,) * (array.ndim - len(spec))
    if isinstance(parameter, QuantizedParameter):
        size, packing = _bytes(array) + _bytes(parameter.scales.get_value()), parameter.packing
        return Row(parameter.name, packing.shape, packing.method, partition, size)
    return Row(parameter.name, array.shape, array.dtype.name, partition, _bytes(array))


def _bytes(array: Any) -> int:
    sharding = getattr(array, "sharding", None)
    shard = array.shape if sharding is None else sharding.shard_shape(array.shape)
    return math.prod(shard) * array.dtype.itemsize
