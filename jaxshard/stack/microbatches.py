"""Cutting a batch into microbatches, and joining their results."""

import jax
from jaxtyping import Array, ArrayLike, PyTree, Shaped

from jaxshard.core.trees import hide_static, is_module, show_static
from jaxshard.sharding.layout import Layout


class Microbatches:
    """A pytree whose arrays of `rows` rows are reshaped to `[count, rows / count, ...]`.

    A microbatch is a run of adjacent rows or, with `strided`, every `count`-th row, so that no row
    leaves the devices that hold it. A module's arrays are never cut.
    """

    def __init__(
        self, tree: PyTree, rows: int, count: int, layout: Layout, strided: bool = False
    ) -> None:
        self.count, self.size, self.strided, self.layout = count, rows // count, strided, layout
        whole = hide_static(tree)

        def is_split(node: PyTree) -> PyTree:
            return jax.tree.map(lambda a: not is_module(node) and a.shape[:1] == (rows,), node)

        self.is_split = jax.tree.map(is_split, whole, is_leaf=is_module)
        self.arrays = jax.tree.map(lambda a, cut: self.split(a) if cut else a, whole, self.is_split)

    def split(
        self, array: Shaped[Array, "rows ..."], *axes: str
    ) -> Shaped[Array, "count size ..."]:
        """Cuts one array. `axes` names the logical axes that follow its rows."""
        if self.strided:
            array = array.reshape(self.size, self.count, *array.shape[1:]).swapaxes(0, 1)
        else:
            array = array.reshape(self.count, self.size, *array.shape[1:])
        return self.layout.constrain(array, None, "batch", *axes)

    def join(self, array: Shaped[Array, "count size ..."]) -> Shaped[Array, "rows ..."]:
        return jax.lax.collapse(array.swapaxes(0, 1) if self.strided else array, 0, 2)

    def rows_of(self, number: ArrayLike) -> tuple[ArrayLike, int]:
        """A microbatch's first row in the batch, and the stride to its next."""
        return (number, self.count) if self.strided else (number * self.size, 1)

    def __getitem__(self, number: ArrayLike) -> PyTree:
        return self.take(self.arrays, number)

    def take(self, arrays: PyTree, number: ArrayLike) -> PyTree:
        """One microbatch of `self.arrays`, or of a replica's part of them."""
        taken = jax.tree.map(
            lambda a, cut: a[number] if cut else a, hide_static(arrays), self.is_split
        )
        return show_static(taken)
