"""The GPUs that can be planned for, and compile-only JAX devices that stand for them."""

import functools
import importlib.metadata
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.experimental import topologies

GPUS_PER_HOST = 8
USABLE_SHARE = 0.9  # of a GPU's memory; CUDA and NCCL need the rest
DEFAULT_SHARE = 0.75  # what JAX takes unless it is told otherwise


class Gpu(NamedTuple):
    """A GPU's data sheet. Sizes are bytes, and speeds bytes a second in one direction."""

    name: str
    capability: tuple[int, int]
    cores: int
    clock_ghz: float
    shared_memory: int
    cache: int
    memory: int
    memory_bandwidth: int
    flops: float  # dense bfloat16; 8-bit floats are twice as fast on the cards that have them
    within_host: float
    between_hosts: float

    def link(self, group: Sequence[int]) -> float:
        """The speed of a ring through these devices, assuming one network card for each GPU."""
        hosts = len({device // GPUS_PER_HOST for device in group})
        if hosts == 1:
            return self.within_host
        return min(self.within_host, self.between_hosts * len(group) / hosts)


_H100 = Gpu(
    name="NVIDIA H100 80GB HBM3",
    capability=(9, 0),
    cores=132,
    clock_ghz=1.98,
    shared_memory=232_448,
    cache=52_428_800,
    memory=84_942_979_072,
    memory_bandwidth=3_352_320_000_000,
    flops=989e12,
    within_host=450e9,
    between_hosts=50e9,
)
GPUS = {
    "a100": Gpu(
        name="NVIDIA A100-SXM4-80GB",
        capability=(8, 0),
        cores=108,
        clock_ghz=1.41,
        shared_memory=166_912,
        cache=41_943_040,
        memory=85_000_000_000,
        memory_bandwidth=2_039_000_000_000,
        flops=312e12,
        within_host=300e9,
        between_hosts=25e9,
    ),
    "h100": _H100,
    "h200": _H100._replace(
        name="NVIDIA H200", memory=150_000_000_000, memory_bandwidth=4_800_000_000_000
    ),
    "rtx4090": Gpu(
        name="NVIDIA GeForce RTX 4090",
        capability=(8, 9),
        cores=128,
        clock_ghz=2.52,
        shared_memory=101_376,
        cache=75_497_472,
        memory=25_000_000_000,
        memory_bandwidth=1_008_000_000_000,
        flops=165e12,
        within_host=25e9,  # PCIe 4
        between_hosts=12.5e9,
    ),
}


def _target_config(gpu: Gpu) -> str:
    """The GPU as XLA's `GpuTargetConfigProto`. With no runtime version, fp8 is widened silently."""
    major, minor = gpu.capability
    hopper = major >= 9
    return f"""
platform_name: "CUDA"  device_description_str: "{gpu.name}"
runtime_version {{ major: 13 minor: 0 }}
dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{
  cuda_compute_capability {{
    major: {major} minor: {minor} {"feature_extension: ACCELERATED_FEATURES" if hopper else ""}
  }}
  core_count: {gpu.cores}  fpus_per_core: {128 if hopper else 64}  clock_rate_ghz: {gpu.clock_ghz}
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {gpu.shared_memory}
  shared_memory_per_core: {gpu.shared_memory + 1024}  l2_cache_size: {gpu.cache}
  device_memory_size: {gpu.memory}  memory_bandwidth: {gpu.memory_bandwidth}
}}"""


@functools.cache
def absent_devices(gpu: str | Gpu, count: int) -> list[jax.Device]:
    """Devices to compile for, which cannot run. This needs the CUDA plugin, and starts JAX."""
    jax.devices()  # loads the plugin
    topology = f"1x{-(-count // GPUS_PER_HOST)}x{min(count, GPUS_PER_HOST)}"
    target = _target_config(GPUS[gpu] if isinstance(gpu, str) else gpu)
    return topologies.get_topology_desc("", "cuda", target_config=target, topology=topology).devices


def lowered_for(device: jax.Device, traced: jax.stages.Traced) -> jax.stages.Lowered:
    """Lowers with `device` as the default: Mosaic reads that one, and takes a CPU for an H100."""
    with jax.default_device(device):
        return traced.lower()


def has_cuda_plugin() -> bool:
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return any(re.search(r"cuda\d+", plugin.name) for plugin in plugins)


def install_advice() -> str:
    version = importlib.metadata.version("jaxlib")
    return (
        "Compiling needs JAX's CUDA plugin, on Linux, but no GPU:\n"
        f"pip install jax-cuda13-plugin=={version} nvidia-cuda-nvcc"
    )
