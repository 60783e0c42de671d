"""Lowering for TPUs that are not there, and reading the lowered program."""

import re

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jaxshard.sharding.mesh import read_sizes

SPLASH_FORWARD = {"splash_mha_fwd_segmented_residuals"}
SPLASH = SPLASH_FORWARD | {f"splash_mha_{part}_segmented_no_residuals" for part in ("dq", "dkv")}


def mesh(text, kind="TPU v5 lite", cores=1):
    sizes, device = read_sizes(text), AbstractDevice(kind, cores, "tpu")
    types = (AxisType.Auto,) * len(sizes)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), types, abstract_device=device)


def exported(function, *arguments):
    """The program's text. `jax.export` refuses a callback, and any GPU kernel."""
    return jax.export.export(jax.jit(function), platforms=["tpu"])(*arguments).mlir_module()


def kernels(text):
    """The names of the TPU kernels. Megablox gives its own none, so they go by their callers."""
    found = set()
    for function in re.split(r"func\.func \w+ @", text)[1:]:
        for name in re.findall(r'@tpu_custom_call\(.*kernel_name = "(\w+)"', function):
            found.add(name if name.startswith("splash") else re.match("[a-z]*", function)[0])
    return found
