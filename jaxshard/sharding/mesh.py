"""Building a device mesh."""

import collections
import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from jaxshard.sharding.axes import KNOWN_AXES

OUTERMOST_FIRST = ("data", "pipeline", "fsdp", "expert", "context", "tensor")  # across hosts


def make_mesh(
    *,
    data: int = 1,
    fsdp: int = 1,
    pipeline: int = 1,
    context: int = 1,
    tensor: int = 1,
    expert: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    **more: int,
) -> Mesh:
    """Builds a mesh with the five standard axes, with `tensor` on the closest devices.

    One axis may be -1 and takes the devices that are left. In one process, a mesh smaller than
    the machine takes the first devices. `expert`, and the `more` axes that a family has registered,
    are part of the mesh only if you name them. They come just before `context`.
    """
    if unknown := [name for name in more if name not in KNOWN_AXES]:
        raise TypeError(f"There is no mesh axis {unknown[0]!r}. Use {', '.join(KNOWN_AXES)}.")
    more = more if expert is None else {"expert": expert} | more
    sizes = {"data": data, "fsdp": fsdp, "pipeline": pipeline, **more}
    sizes |= {"context": context, "tensor": tensor}
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or (size < 1 and size != -1):
            raise ValueError(f"{name}={size!r}: give a positive whole number, or -1 for the rest.")
    _spare_threads_for_simulation()
    pool = list(jax.devices() if devices is None else np.ravel(np.asarray(devices)))
    asked = ", ".join(f"{name}={size}" for name, size in sizes.items() if size != 1)
    open_axes = [name for name, size in sizes.items() if size == -1]
    needed = math.prod(size for size in sizes.values() if size != -1)
    if len(open_axes) > 1:
        raise ValueError(f"Only one mesh axis may be -1, but got {asked}. Give the others a size.")
    if needed > len(pool):
        raise ValueError(
            f"The mesh ({asked}) needs {needed} devices, but there are {len(pool)}. Make it "
            f"smaller, or simulate CPU devices: set JAX_NUM_CPU_DEVICES={needed} (and "
            "JAX_PLATFORMS=cpu) before JAX starts."
        )
    if open_axes:
        if len(pool) % needed:
            raise ValueError(
                f"The mesh ({asked}) cannot fill {len(pool)} devices, since {needed} does not "
                f"divide {len(pool)}. Give {open_axes[0]} a size, or change the other axes."
            )
        sizes[open_axes[0]], needed = len(pool) // needed, len(pool)
    if needed < len(pool) and len({device.process_index for device in pool}) > 1:
        raise ValueError(
            f"The mesh ({asked or 'all axes 1'}) covers {needed} of {len(pool)} devices, but with "
            "several processes it must cover all. Set one axis to -1, for example data=-1."
        )
    pool, is_tpu = pool[:needed], pool[0].platform == "tpu"
    if not (is_tpu or _spans_hosts(pool)):
        return Mesh(np.reshape(pool, tuple(sizes.values())), tuple(sizes))
    # Stages exchange less than FSDP's shards do, so they get the slower links.
    by_traffic = {name: sizes[name] for name in ("data", "pipeline", *sizes)}
    grid = _tpu_grid(by_traffic, pool) if is_tpu else np.reshape(pool, tuple(by_traffic.values()))
    return Mesh(grid.swapaxes(1, 2), tuple(sizes))


def _tpu_grid(sizes: dict[str, int], pool: list[jax.Device]) -> np.ndarray:
    """Lays the first axes across the slices, and the rest along each slice's own links."""
    slices = collections.Counter(getattr(device, "slice_index", 0) for device in pool)
    if len(set(slices.values())) > 1:
        raise ValueError(
            f"The mesh takes {', '.join(map(str, slices.values()))} devices from its TPU slices, "
            "but must take as many from each. Cover all devices, for example with data=-1."
        )
    if len(slices) == 1:
        places = [(*device.coords, device.core_on_chip) for device in pool]
        if math.prod(np.ptp(places, axis=0) + 1) != len(pool):  # JAX orders only a whole box
            return np.reshape(pool, tuple(sizes.values()))
        return mesh_utils.create_device_mesh(
            [*sizes.values()], pool, allow_split_physical_axes=True
        )
    across: dict[str, int] = {}
    for name, size in sizes.items():
        across[name] = math.gcd(size, len(slices) // math.prod(across.values()))
        if across[name] > 1 and name not in ("data", "pipeline", "fsdp"):
            warnings.warn(
                f"The {name} axis crosses TPU slices, whose network is far slower than the links "
                f"within one. Make data * pipeline * fsdp a multiple of the {len(slices)} slices.",
                stacklevel=3,
            )
    within = [size // across[name] for name, size in sizes.items()]
    return mesh_utils.create_hybrid_device_mesh(
        within, [*across.values()], pool, allow_split_physical_axes=True
    )


def _spans_hosts(pool: list[jax.Device]) -> bool:
    """Whether some devices lack fast links to others. JAX calls a linked set a slice."""
    slices = {getattr(device, "slice_index", device.process_index) for device in pool}
    processes = {device.process_index for device in pool}
    # GPUs that are only described to the compiler all claim the first slice.
    return len(slices) > 1 or (len(processes) > 1 and len(pool) > 8)


def _spare_threads_for_simulation() -> None:
    """Enlarges XLA's thread pool, if devices are simulated and JAX has not started yet.

    A simulated device blocks a thread in each collective and may be in several at once. With the
    default of one thread a device, a machine with few cores can deadlock.
    """
    devices = jax.config.values["jax_num_cpu_devices"]
    if devices > 1 and 2 * devices > (os.cpu_count() or 1):
        os.environ.setdefault("PJRT_NPROC", str(2 * devices))


def parse_mesh(text: str) -> Mesh:
    """Builds the mesh for text such as `data=2,tensor=2`."""
    return make_mesh(**read_sizes(text))


def read_sizes(text: str) -> dict[str, Any]:
    """Returns the arguments of `make_mesh` for text such as `data=2,tensor=2`."""
    sizes: dict[str, Any] = {}
    for item in text.split(","):
        name, _, size = (part.strip() for part in item.partition("="))
        if name not in KNOWN_AXES or name in sizes or not size.removeprefix("-").isdecimal():
            raise ValueError(
                f"Cannot read {item!r} in the mesh {text!r}. Write it like data=2,tensor=2, naming "
                f"each of {', '.join(KNOWN_AXES)} at most once."
            )
        sizes[name] = int(size)
    return sizes
