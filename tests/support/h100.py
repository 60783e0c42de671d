"""Compiling for H100s that are not there, and reading the compiled program."""

import functools
import math
import re
from typing import NamedTuple

import jax
from flax import nnx
from jax.experimental import topologies

import jaxshard as js
from jaxshard.weights.load import abstract_model

_DESCRIPTION = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000
}"""
_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"


@functools.cache
def _devices():
    jax.devices()  # loads the plugin
    return topologies.get_topology_desc(
        "", "cuda", target_config=_DESCRIPTION, topology="1x1x8"
    ).devices


def mesh(**sizes):
    return js.make_mesh(**sizes, devices=_devices())


def array(on, shape, dtype, *spec):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(on, jax.P(*spec)))


def compiled(function, *arguments, donate=()):
    with jax.default_matmul_precision(None):
        lowered = jax.jit(function, donate_argnums=donate).lower(*arguments)
    # Matrix products go to cuBLAS: generating them is slow, and changes no collective.
    return lowered.compile({"xla_gpu_enable_triton_gemm": False})


def model(config, on, **options):
    return abstract_model(config, mesh=on, **{"dtype": "bfloat16"} | options)


def gradient_step(model, rows, length, **options):
    ids = array(model.mesh, (rows, length), "int32", model.layout.axes("batch") or None)

    def step(model, ids):
        batch = {"input_ids": ids, "labels": ids}
        return js.value_and_grad(nnx.clone(model), batch, **options)

    return compiled(step, model, ids)


def temporary_bytes(program):
    return program.memory_analysis().temp_size_in_bytes


class Collective(NamedTuple):
    kind: str
    dtype: str
    shape: tuple[int, ...]
    in_loop: bool

    @property
    def size(self):
        return math.prod(self.shape)


def collectives(program):
    """One entry for each array that a collective returns."""
    found = []
    pattern = rf"= (.*?) ({_KINDS})(?:-done)?\("  # a -start would list its operands too
    for body, in_loop in _computations(program.as_text()):
        for result, kind in re.findall(pattern, body):
            for dtype, dims in re.findall(r"(\w+)\[([\d,]*)\]", result):
                shape = tuple(map(int, filter(None, dims.split(","))))
                found.append(Collective(kind, dtype, shape, in_loop))
    return found


def _computations(text):
    """Each computation's text, and whether a loop reaches it."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))
    looped, waiting = set(), re.findall(r"body=%([\w.-]+)", text)
    while waiting:
        if (name := waiting.pop()) in bodies and name not in looped:
            looped.add(name)
            waiting += re.findall(r"%([\w.-]+)", bodies[name])
    assert bodies
    return [(body, name in looped) for name, body in bodies.items()]
