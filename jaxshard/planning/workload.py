"""The planner's question, a `Workload`, and each possible answer, a `Choice`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax

from jaxshard.core.errors import check_count
from jaxshard.io.sources.prequantized import format_of, split_config
from jaxshard.layers.quantized import check_method
from jaxshard.planning.hardware import GPUS, GPUS_PER_HOST
from jaxshard.sharding.mesh import read_sizes
from jaxshard.stack.matmul_dtype import check_matmul_dtype
from jaxshard.stack.pipeline.schedule import Schedule

_MAX_DEVICES = 2**14
AXES = ("data", "fsdp", "pipeline", "expert", "context", "tensor")  # in a mesh's order
MeshSizes = str | Mapping[str, int] | jax.sharding.Mesh | jax.sharding.AbstractMesh


@dataclasses.dataclass(frozen=True)
class Workload:
    """`js.plan`'s arguments. Where `remat` or `microbatches` is None, the planner chooses."""

    config: dict[str, Any] = dataclasses.field(repr=False)
    architecture: str
    gpu: str
    devices: int
    batch: int
    length: int
    lora: int | None = None
    remat: bool | str | None = None
    microbatches: int | None = None
    param_dtype: str = "float32"
    class_is_chosen: bool = False  # the caller passed `cls`
    module: str = "jaxshard.models"  # where the model's class is defined
    scan_layers: bool = False
    quantize: str | None = None
    offload_optimizer: bool = False
    matmul_dtype: str | None = None

    @property
    def quantized_to(self) -> str | None:
        """The kind of codes that the weights have, by the checkpoint's config or by `quantize`."""
        published = split_config(self.config)[1]
        return format_of(published).encoding.method if published else self.quantize

    def __post_init__(self) -> None:
        if self.module == "__main__":
            raise ValueError(
                f"The planner compiles in another process, which cannot see {self.architecture}. "
                "Define and register it in a module that can be imported."
            )
        if self.gpu not in GPUS:
            raise ValueError(f"Unknown GPU {self.gpu!r}. Choose from {', '.join(GPUS)}.")
        for name in ("devices", "batch", "length", "lora", "microbatches"):
            if getattr(self, name) is not None or name not in ("lora", "microbatches"):
                check_count(name, getattr(self, name))
        check_method(self.quantize)
        check_matmul_dtype(self.matmul_dtype, GPUS[self.gpu].name, GPUS[self.gpu].capability)
        if self.quantized_to and not self.lora:
            raise ValueError(
                "Quantised weights cannot train. Add --lora (lora=True in Python), or plan an "
                "unquantised checkpoint without quantize."
            )
        partial_host = self.devices > GPUS_PER_HOST and self.devices % GPUS_PER_HOST
        if partial_host or self.devices > _MAX_DEVICES:
            raise ValueError(
                f"devices={self.devices} is no number of whole hosts. Give up to {GPUS_PER_HOST}, "
                f"or a multiple of {GPUS_PER_HOST} up to {_MAX_DEVICES}."
            )
        if self.batch % (self.microbatches or 1):
            raise ValueError(
                f"A batch of {self.batch} rows does not divide into {self.microbatches} "
                "microbatches. Change one of them, or leave microbatches to the planner."
            )


@dataclasses.dataclass(frozen=True)
class Choice:
    """A mesh, and the options that go with it."""

    data: int = 1
    fsdp: int = 1
    pipeline: int = 1
    context: int = 1
    tensor: int = 1
    microbatches: int = 1
    remat: bool | str = False
    sequence_parallel: bool = False
    gather_once: bool = False
    pipeline_chunks: int = 1
    expert: int = 1

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES if axis != "expert" or self.expert > 1}

    @property
    def batch_shards(self) -> int:
        return self.data * self.fsdp * self.expert

    @property
    def mesh(self) -> dict[str, int]:
        """The axes that are split, as arguments for `make_mesh`."""
        return {axis: size for axis, size in self.sizes.items() if size > 1}

    @property
    def idle_share(self) -> float:
        return Schedule("1f1b", self.pipeline, self.microbatches, self.pipeline_chunks).idle_share

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self.mesh.items()) or "data=1"


def mesh_sizes(mesh: MeshSizes, devices: int | None) -> dict[str, int]:
    """The sizes in text like `fsdp=4,tensor=2`, a mapping or a mesh, with a -1 filled in."""
    sizes = read_sizes(mesh) if isinstance(mesh, str) else getattr(mesh, "shape", mesh)
    if not isinstance(sizes, Mapping) or not set(sizes) <= set(AXES):
        raise ValueError(
            f"Cannot read mesh={mesh!r}. Write it like 'fsdp=4,tensor=2', with axes from "
            f"{', '.join(AXES)}."
        )
    known = {axis: size for axis, size in sizes.items() if size != -1}
    for axis, size in known.items():
        check_count(axis, size)
    needed, open_axes = math.prod(known.values()), set(sizes) - set(known)
    if len(open_axes) > 1:
        raise ValueError("Only one mesh axis may be -1. Give the others a size.")
    if open_axes and devices is None:
        raise ValueError("The mesh has an axis of -1. Give it a size, or say how many devices.")
    if devices is not None and (devices % needed if open_axes else devices != needed):
        raise ValueError(
            f"The mesh's sizes multiply to {needed}, which cannot fill {devices} devices. Change "
            "the mesh or devices."
        )
    return known | dict.fromkeys(open_axes, (devices or needed) // needed)
