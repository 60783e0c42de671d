"""From a back end's name to its kernels for a device, and the rows in their tiles."""

import importlib
from typing import Any

from jaxshard.kernels.gpu_info import GpuInfo
from jaxshard.kernels.ragged_dot.tiles import Backend

MODULES = {
    "hopper": "jaxshard.kernels.ragged_dot.mosaic",
    "triton": "jaxshard.kernels.ragged_dot.triton",
    "mma": "jaxshard.kernels.ragged_dot.mosaic",
}
# A tile's rows, by the fewest rows in a group that get it. Padding adds half a tile to a group on
# average, but a low tile reads the group's matrix more often.
_ROWS = {1024: 128, 256: 64, 64: 32}
_FEWEST_ROWS = 16  # of a tensor-core product


def wanted_rows(rows_per_group: int) -> int:
    return next((rows for least, rows in _ROWS.items() if rows_per_group >= least), _FEWEST_ROWS)


def route(name: str, device: Any, rows: int) -> tuple[Backend, int]:
    """The back end, and the nearest to `rows` that its tiles can have."""
    # Imported late: no JAX that we support has what every back end needs.
    module = importlib.import_module(MODULES[name])
    card, interpret = GpuInfo.of(device) or GpuInfo(), device.platform == "cpu"
    if name == "triton":
        return module.Triton(card, interpret), rows
    return module.Mosaic(card, interpret, wgmma=name == "hopper"), max(rows, module.ROWS)
