"""The ragged dot with its operands rounded to 8-bit floats, and the back ends that take those."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxshard.kernels import requirements
from jaxshard.kernels.float8 import FLOAT8, LOWEST_EXPONENT, for_sum_over_rows, rounded, scaled
from jaxshard.kernels.ragged_dot.backends import RAGGED_DOT
from jaxshard.kernels.ragged_dot.tiles import Build, Matrices, Products, RaggedDotSpec, Rows, Tiles
from jaxshard.kernels.requirements import Target
from jaxshard.kernels.selection import Kernel

LEAST_TILE = 64  # rows, which a kernel's gradient adds up in one step


def _hopper(target: Target, _: str) -> str | None:
    return requirements.hopper(target, "bfloat16")


def _triton(target: Target, _: str) -> str | None:
    if target.gpu.capability < (8, 9):
        return "it needs compute capability 8.9 or more"
    if target.gpu.capability == (9, 0):
        return "on a Hopper it widens 8-bit floats"
    return requirements.triton(target, "bfloat16")


FLOAT8_RAGGED_DOT = Kernel[RaggedDotSpec, Build](
    "float8 ragged dot",
    [
        dataclasses.replace(RAGGED_DOT[name], requires=requires)
        for name, requires in (("hopper", _hopper), ("triton", _triton))
    ],
    "Experts on this {device} are rounded to float8 but multiplied in a wider type, which is "
    "slower than not rounding them ({reasons}).",
)


def choose(device: jax.Device, tile: int, wide: Products, dtype: DTypeLike) -> Products:
    """Returns products in 8 bits or, failing that, `wide`'s on the same values in `dtype`."""
    target = Target.of(device)
    if backend := FLOAT8_RAGGED_DOT.choose(target, RaggedDotSpec(FLOAT8.dtype.name, tile)):
        return _Rounding(backend.load()(target, tile)[0], FLOAT8)
    return _Rounding(wide, dtype)


@dataclasses.dataclass(frozen=True)
class _Rounding:
    """`Products` with a scale for each row, one for all matrices, and one for each's gradient."""

    backend: Products
    operand_dtype: DTypeLike

    def product(self, rows: Rows, kernels: Matrices, tiles: Tiles, *, transposed: bool) -> Rows:
        left, right = rounded(rows, [1]), rounded(kernels)
        first, second = (part.codes.astype(self.operand_dtype) for part in (left, right))
        result = self.backend.product(first, second, tiles, transposed=transposed)
        return scaled(result, left.exponents + right.exponents, rows.dtype)

    def kernel_gradient(
        self, rows: Rows, cotangent: Rows, tiles: Tiles, *, groups: int
    ) -> Matrices:
        owns = jax.nn.one_hot(tiles.owners, groups, dtype=bool)

        def by_group(exponents: jax.Array) -> jax.Array:
            by_tile = exponents.reshape(len(owns), -1).max(1, keepdims=True)
            return jnp.where(owns, by_tile, LOWEST_EXPONENT).max(0)

        def of_sums(exponents: jax.Array) -> jax.Array:
            return by_group(exponents)[tiles.owners].repeat(len(rows) // len(owns))[:, None]

        left = rounded(rows, [1])
        right = for_sum_over_rows(cotangent, left, of_sums)
        first, second = (part.codes.astype(self.operand_dtype) for part in (left, right))
        result = self.backend.kernel_gradient(first, second, tiles, groups=groups)
        return scaled(result, by_group(right.exponents)[:, None, None], rows.dtype)
