"""Adding adapters into their weights, and measuring how much of that 16 bits would lose."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxshard.core.trees import jit_arrays, named_variables
from jaxshard.layers.base import Layer
from jaxshard.layers.precision import is_16_bits
from jaxshard.lora.layers import Adapter
from jaxshard.lora.modules_to_save import untie
from jaxshard.lora.sites import Site, sites_of, tied_ends
from jaxshard.models.base import PretrainedModel
from jaxshard.models.naming import recatalogue

# The rounding error that is accepted, as a share of the update's norm. bfloat16 errs by this much
# on an update of about 0.3% of the weights.
_LARGEST_ERROR = 0.5
_NOISE = 1e-6  # of the weights' norm: float32's own error, as in an untrained DoRA


def merge_sites(model: nnx.Module, adapters: Mapping[Site, Adapter]) -> None:
    """Removes these adapters, and adds the enabled ones into their unquantized weights."""
    enabled = {site.name: adapter for site, adapter in adapters.items() if adapter.enabled}
    for site in adapters:
        site.set_adapter(None)
    for embedding, head in tied_ends(model):
        if enabled.keys() & {embedding.name, head.name}:  # an adapter changes one end alone
            untie(model, head)
    for site in sites_of(model):
        if site.name in enabled:
            site.weight.set_value(_merged(site.weight, enabled[site.name], site.is_head))
    recatalogue(model)


def _sum(weight: jax.Array, adapter: Adapter, outputs_first: bool) -> jax.Array:
    return adapter.added_to(weight.T).T if outputs_first else adapter.added_to(weight)


@jit_arrays
def _merged(weight: nnx.Variable, adapter: Adapter, outputs_first: bool) -> jax.Array:
    """The sum, in the weight's type and shards."""
    total = _sum(weight[...], adapter, outputs_first).astype(weight.dtype)
    return adapter.layout.pin_variables(weight.replace(total))[...]


@jit_arrays
def _squares(weight: nnx.Variable, adapter: Adapter, outputs_first: bool, dtype: str) -> jax.Array:
    """The squared norms of the rounding error, of the update, and of the sum."""
    total, info = _sum(weight[...], adapter, outputs_first), jnp.finfo(dtype)
    # XLA would skip a cast there and back. All exponents stay, as float16 has subnormal numbers.
    rounded = jax.lax.reduce_precision(total, exponent_bits=8, mantissa_bits=info.nmant)
    return jnp.stack([(part**2).sum() for part in (total - rounded, total - weight[...], total)])


def check_rounding(model: nnx.Module, adapters: Mapping[Site, Adapter]) -> None:
    """Raises if merging would round much of the update away, in a type the user did not choose."""
    in_stored_dtype = {
        id(layer)
        for _, part in nnx.iter_modules(model)
        if isinstance(part, PretrainedModel) and part.origin.has_stored_dtype
        for _, layer in nnx.iter_modules(part)
    }
    sums = np.zeros(3)
    for site, adapter in adapters.items():
        stored = site.layer.param_dtype
        if adapter.enabled and id(site.layer) in in_stored_dtype and stored.itemsize == 2:
            dtype = stored.name
            # Fetched at once, so that only one quantized weight is expanded at a time.
            sums += np.asarray(_squares(site.plain_weight(), adapter, site.is_head, dtype))
    error, update, weights = np.sqrt(sums)
    if error > _LARGEST_ERROR * update and update > _NOISE * weights:
        raise ValueError(
            f"The adapters change their weights by only {100 * update / weights:.2g}%, and "
            f"rounding to the checkpoint's {dtype} would err by {error / update:.0%} of that, so "
            'nothing was merged. js.merge_lora(model, dtype="float32") keeps it all, in twice the '
            f'memory, and dtype="{dtype}" accepts the rounding. On the command line, pass '
            f"--dtype float32 or --dtype {dtype}."
        )


def widen(model: nnx.Module) -> None:
    """Makes the 16-bit layers store their weights in float32, and compute in it."""
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, Layer) and layer.param_dtype.itemsize == 2:
            # A narrower product would round the sums again at every call.
            layer.param_dtype = layer.dtype = jnp.dtype(jnp.float32)
            for _, variable in named_variables(layer):
                if is_16_bits(variable.get_value()):
                    variable.set_value(variable.get_value().astype(jnp.float32))
