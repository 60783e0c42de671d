"""A train step's FLOPs and the devices' peak rate, from which utilisation follows."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.filterlib import Filter
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval

from jaxshard.core.arrays import as_arrays
from jaxshard.layers.mode import RunMode, running_with
from jaxshard.layers.precision import is_16_bits
from jaxshard.sharding.layout import Layout, MeshLike
from jaxshard.training.gradients import value_and_grad
from jaxshard.training.objective import Batch, LossFn

# Dense bfloat16 TFLOP/s by the makers' data sheets. The first match in a device's kind wins.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "TPU v4 lite": 137,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v6": 918,
    "TPU7": 2310 / 2,  # each of a chip's two cores is a device
}


def peak_flops(mesh: MeshLike = None) -> float | None:
    """The nominal bfloat16 FLOP/s of all the mesh's devices, or None for an unknown kind."""
    mesh = mesh.mesh if isinstance(mesh, Layout) else mesh
    devices = mesh.devices.ravel() if isinstance(mesh, jax.sharding.Mesh) else jax.devices()[:1]
    known = (peak for name, peak in _PEAK_TFLOPS.items() if name in devices[0].device_kind)
    return next((1e12 * peak * len(devices) for peak in known), None)


def flops_per_step(
    model: nnx.Module, batch: Batch, *, loss_fn: LossFn | None = None, wrt: Filter = None
) -> int:
    """The FLOPs of the matrix products that `value_and_grad` needs, over all devices.

    Causal attention counts as half the square. Recomputation, idle stages and padding count for
    nothing, so the result is that of one device. It traces the model, and runs nothing.
    """

    def step(model: nnx.Module, arrays: dict[str, jax.Array]) -> tuple[jax.Array, nnx.State]:
        model = nnx.clone(model)
        model.set_attributes(layout=Layout(), raise_if_not_found=False)
        with running_with(RunMode(counting_flops=True)):
            return value_and_grad(model, static | arrays, loss_fn=loss_fn, wrt=wrt)

    static = {name: value for name, value in batch.items() if isinstance(value, int | str)}
    arrays = {
        name: value if isinstance(value, jax.ShapeDtypeStruct) else as_arrays({name: value})[name]
        for name, value in batch.items()
        if name not in static
    }
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(np.shape(a), jnp.result_type(a)), arrays)
    jaxpr = jax.make_jaxpr(step)(jax.tree.map(_trainable_like, model), shapes).jaxpr
    return round(_jaxpr_flops(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]))


def _trainable_like(array: jax.Array) -> jax.ShapeDtypeStruct:
    """Widens 16-bit weights, which the step may refuse to train. The count is the same."""
    return jax.ShapeDtypeStruct(array.shape, jnp.float32 if is_16_bits(array) else array.dtype)


def _jaxpr_flops(jaxpr: Jaxpr) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        inner = sum(map(_jaxpr_flops, jaxprs_in_params(equation.params)))
        share = 0.5 if "causal" in str(equation.source_info.name_stack).split("/") else 1
        total += share * (_matmul_flops(equation) + inner * equation.params.get("length", 1))
    return total


def _matmul_flops(equation: JaxprEqn) -> int:
    if equation.primitive.name != "dot_general":
        return 0
    arrays: Any = equation.invars[0].aval, equation.outvars[0].aval
    (left, result), ((contracted, _), _) = arrays, equation.params["dimension_numbers"]
    return 2 * result.size * math.prod(left.shape[axis] for axis in contracted)
