"""The sum of a weight and its adapter, and how much of the update a 16-bit weight keeps."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxshard.core.trees import jit_arrays, named_variables
from jaxshard.layers.base import Layer
from jaxshard.layers.lora import Adapter
from jaxshard.layers.precision import is_16_bits
from jaxshard.lora.sites import Site
from jaxshard.models.base import PretrainedModel

# Of the update's norm. bfloat16 errs by this much on an update of about 0.3% of the weights.
_LARGEST_ERROR = 0.5
_NOISE = 1e-6  # of the weights' norm: float32's own error, as in an untrained DoRA


def _sum(weight: jax.Array, adapter: Adapter, outputs_first: bool) -> jax.Array:
    def padded(array: jax.Array) -> jax.Array:
        return jnp.pad(array, [(0, a - b) for a, b in zip(kernel.shape, array.shape, strict=True)])

    kernel, down, up = weight.T if outputs_first else weight, adapter.down, adapter.up
    total = kernel + padded(jnp.matmul(down[...], up[...], precision="highest")) * adapter.scale
    if adapter.magnitude is not None:
        lengths = jnp.linalg.norm(total, axis=0, keepdims=True)
        total *= padded(adapter.magnitude[...][None])[:1] / jnp.where(lengths > 0, lengths, 1)
    return total.T if outputs_first else total


@jit_arrays
def merged(weight: nnx.Variable, adapter: Adapter, outputs_first: bool) -> jax.Array:
    """The sum, in the weight's type and shards."""
    total = _sum(weight[...], adapter, outputs_first).astype(weight.dtype)
    return adapter.layout.pin_variables(weight.replace(total))[...]


@jit_arrays
def _squares(weight: nnx.Variable, adapter: Adapter, outputs_first: bool, dtype: str) -> jax.Array:
    """The squared norms of the rounding error, of the update, and of the sum."""
    total, form = _sum(weight[...], adapter, outputs_first), jnp.finfo(dtype)
    # XLA would skip a cast there and back. All exponents stay, as float16 has subnormal numbers.
    rounded = jax.lax.reduce_precision(total, exponent_bits=8, mantissa_bits=form.nmant)
    return jnp.stack([(each**2).sum() for each in (total - rounded, total - weight[...], total)])


def check_rounding(model: nnx.Module, sites: list[Site]) -> None:
    """Refuses to lose much of the update to a 16-bit type that only the checkpoint chose."""
    unasked = {
        id(layer)
        for _, part in nnx.iter_modules(model)
        if isinstance(part, PretrainedModel) and part.origin.has_stored_dtype
        for _, layer in nnx.iter_modules(part)
    }
    narrow = [s for s in sites if id(s.layer) in unasked and s.layer.param_dtype.itemsize == 2]
    sums = np.zeros(3)
    for site in (site for site in narrow if site.adapter.enabled):
        dtype = site.layer.param_dtype.name
        # Read at once, so that only one quantised weight is expanded at a time.
        sums += np.asarray(_squares(site.plain_weight, site.adapter, site.owner is not None, dtype))
    error, update, weights = np.sqrt(sums)
    if error > _LARGEST_ERROR * update and update > _NOISE * weights:
        raise ValueError(
            f"The adapters change their weights by only {100 * update / weights:.2g}%, and "
            f"rounding to the checkpoint's {dtype} would err by {error / update:.0%} of that, so "
            'nothing was merged. js.merge_lora(model, dtype="float32") keeps it all, in twice the '
            f'memory, and dtype="{dtype}" accepts the rounding. On the command line, pass '
            f"--dtype float32 or --dtype {dtype}."
        )


def widen(model: nnx.Module, dtype: DTypeLike) -> None:
    """Makes the layers hold their weights in a wider type, and compute in it."""
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, Layer) and layer.param_dtype.itemsize == 2:
            # A narrower product would round the sums again at every call.
            layer.param_dtype = layer.dtype = jnp.dtype(dtype)
            for _, variable in named_variables(layer):
                if is_16_bits(variable.get_value()):
                    variable.set_value(variable.get_value().astype(dtype))
