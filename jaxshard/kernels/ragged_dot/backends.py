"""The back ends of the ragged dot, and which one a device gets."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxshard.kernels import requirements
from jaxshard.kernels.ragged_dot import loop, self_test
from jaxshard.kernels.ragged_dot.tiles import Build, Products, RaggedDotSpec
from jaxshard.kernels.requirements import Target
from jaxshard.kernels.selection import Backend, Kernel

RAGGED_DOT = Kernel[RaggedDotSpec, Build](
    "ragged dot",
    [
        Backend(
            "hopper",
            f"{__package__}.mosaic:hopper",
            self_test.error,
            requirements.hopper,
            avoided=lambda *_: requirements.hopper_has_passed(),
        ),
        Backend("triton", f"{__package__}.triton:triton", self_test.error, requirements.triton),
        Backend("mma", f"{__package__}.mosaic:mma", self_test.error, requirements.mma),
        Backend(
            "megablox",
            f"{__package__}.megablox:megablox",
            self_test.megablox_error,
            requirements.tpu,
            platform="tpu",
        ),
    ],
    "Experts on this {device} run as an XLA loop over tiles, many times slower than a kernel "
    "({reasons}). {advice}",
)
# The rows in a tile, by the fewest rows in a group that get it. Padding adds half a tile to a group
# on average, but smaller tiles read the group's matrix more often.
_TILE_ROWS = {1024: 128, 256: 64, 64: 32, 0: 16}


def tile_rows(rows_per_group: int) -> int:
    return next(rows for least, rows in _TILE_ROWS.items() if rows_per_group >= least)


def build(name: str, device: jax.Device, rows: int) -> tuple[Products, int]:
    """Returns the named back end's products, and the nearest to `rows` that its tiles can have."""
    return RAGGED_DOT[name].load()(Target.of(device), rows)


def choose(
    device: jax.Device, dtype: DTypeLike, rows_per_group: int
) -> tuple[Products | None, int]:
    """Returns the fastest products on `device`, or None for `loop`, and the rows in a tile.

    `rows_per_group` is an average.
    """
    spec = RaggedDotSpec(jnp.dtype(dtype).name, tile_rows(rows_per_group))
    if backend := RAGGED_DOT.choose(Target.of(device), spec):
        return build(backend.name, device, spec.rows)
    return None, loop.tile_rows(rows_per_group)
