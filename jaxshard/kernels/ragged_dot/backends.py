"""Which back end computes a grouped product on a device."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxshard.kernels import needs, selection
from jaxshard.kernels.ragged_dot import loop, routes, self_test
from jaxshard.kernels.ragged_dot.tiles import Backend

GPU_ORDER = ("hopper", "triton", "mma")  # the fastest first


def choose(device: Any, dtype: DTypeLike, rows_per_group: int) -> tuple[Backend | None, int]:
    """The kernels for `device`, or None for the loop, and the rows in a tile.

    A group has `rows_per_group` on average.
    """
    if selection.is_gpu(device):
        kind = self_test.Kind(jnp.dtype(dtype).name, routes.wanted_rows(rows_per_group))
        name, causes = selection.first_sound(
            GPU_ORDER,
            lambda name: objection(name, device, dtype),
            device,
            selection.SelfTest("grouped product", self_test.error, kind),
        )
        if name is not None:
            return routes.route(name, device, kind.rows)
        selection.warn_once(
            f"Experts on this {device.device_kind} run as an XLA loop over tiles, many times "
            f"slower than a kernel ({causes}). {needs.cure(device, dtype)}"
        )
    return None, loop.tile_rows(rows_per_group)


def obstacle(name: str, device: Any, dtype: DTypeLike) -> str | None:
    """Why a GPU back end cannot run, if it cannot. A CPU interprets it."""
    interpret = device.platform == "cpu"
    found = needs.input_obstacle(name, device, dtype, interpret)
    return found or needs.jax_obstacle(name, routes.MODULES[name], interpret)


def objection(name: str, device: Any, dtype: DTypeLike) -> str | None:
    """Why `choose` passes over a GPU back end without trying it, if it does."""
    return obstacle(name, device, dtype) or selection.unproven(name)
