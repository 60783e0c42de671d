"""Normalisation over the last axis, computed in float32."""

from typing import Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.layers.base import Layer, LayerOptions
from jaxshard.layers.products import traits
from jaxshard.layers.remat import recomputed

_Arrays = tuple[jax.Array, ...]
_RUN = 128  # tokens


class _Norm(Layer):
    epsilon: float

    def __call__(self, x: jax.Array) -> jax.Array:
        def run(norm: _Norm, x: jax.Array) -> jax.Array:
            wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
            return norm.normalize(wide).astype(norm.dtype)

        # A barrier would hold up a sequence's exchanges, and a pipeline's loop is one already.
        prevent_cse = not (self.layout.exchanges_sequence or self.layout.axes("layers"))
        return recomputed(run, prevent_cse, of=self)(self, x)

    def normalize(self, x: jax.Array) -> jax.Array:
        """The norm itself, of an input in float32. Another kind of norm overrides this."""
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)

    def _spread(self, parameter: nnx.Param, like: jax.Array) -> jax.Array:
        value, shards = self.read(parameter, like.dtype), self.layout.size("sequence")
        in_runs = like.ndim == 3 and like.shape[1] % (shards * _RUN) == 0
        if in_runs and traits(self.layout).sums_together:
            return _summed_in_runs(value, like.shape)
        return jnp.broadcast_to(value, like.shape)


class RMSNorm(_Norm):
    """Divides by the root mean square, then scales."""

    def __init__(
        self, features: int, *, epsilon: float = 1e-6, **options: Unpack[LayerOptions]
    ) -> None:
        super().__init__(**options)
        self.epsilon = epsilon
        self.scale = self.parameter(jax.nn.initializers.ones, (features,), (None,), options["rngs"])

    def normalize(self, x: jax.Array) -> jax.Array:
        return super().normalize(x) * self._spread(self.scale, x)


class ZeroCenteredRMSNorm(RMSNorm):
    """An RMSNorm that scales by one plus its weight, which starts at zero."""

    def __init__(
        self, features: int, *, epsilon: float = 1e-6, **options: Unpack[LayerOptions]
    ) -> None:
        super().__init__(features, epsilon=epsilon, **options)
        self.scale[...] *= 0

    def _spread(self, parameter: nnx.Param, like: jax.Array) -> jax.Array:
        return 1 + super()._spread(parameter, like)


class LayerNorm(_Norm):
    """Subtracts the mean, divides by the standard deviation and, if `affine`, scales and shifts."""

    def __init__(
        self,
        features: int,
        *,
        epsilon: float = 1e-5,
        affine: bool = True,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**options)
        self.epsilon, self.affine = epsilon, affine
        if affine:
            self.scale, self.bias = (
                self.parameter(init, (features,), (None,), options["rngs"])
                for init in (jax.nn.initializers.ones, jax.nn.initializers.zeros)
            )

    def normalize(self, x: jax.Array) -> jax.Array:
        if not self.affine:
            return _standardized(x, self.epsilon)
        in_one_pass = jnp.dtype(self.dtype).itemsize == 2 and traits(self.layout).sums_together
        norm = _with_one_pass_sums if in_one_pass else _layer_norm
        return norm(self.epsilon, x, self._spread(self.scale, x), self._spread(self.bias, x))


_summed_in_runs = jax.custom_jvp(jnp.broadcast_to, nondiff_argnums=(1,))


@_summed_in_runs.defjvp
def _through_runs(
    shape: tuple[int, ...], primals: _Arrays, tangents: _Arrays
) -> tuple[jax.Array, jax.Array]:
    """A weight's gradient is summed over short runs of tokens first, and then over the runs.

    The kernel for the input's gradient can take the first sum along. For one sum over a few
    thousand tokens, XLA would write all its terms out in float32.
    """
    rows, length, features = shape
    by_run = jnp.broadcast_to(tangents[0], (rows, length // _RUN, features))
    return jnp.broadcast_to(primals[0], shape), jax.lax.optimization_barrier(by_run).repeat(_RUN, 1)


def _mean(x: jax.Array) -> jax.Array:
    return x.mean(-1, keepdims=True)


def _standardized(x: jax.Array, epsilon: float) -> jax.Array:
    x -= _mean(x)
    return x * jax.lax.rsqrt(_mean(jnp.square(x)) + epsilon)


def _layer_norm(epsilon: float, x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    return _standardized(x, epsilon) * scale + bias


_with_one_pass_sums = jax.custom_jvp(_layer_norm, nondiff_argnums=(0,))


@_with_one_pass_sums.defjvp
def _derivative(epsilon: float, primals: _Arrays, tangents: _Arrays) -> tuple[jax.Array, jax.Array]:
    """No sum over a row needs another, so one kernel of the backward pass takes them all.

    The variance then loses some of float32's digits, but fewer than 16-bit inputs lack.
    """
    (x, scale, _), (dx, d_scale, d_bias) = primals, tangents
    mean, d_mean = _mean(x), _mean(dx)
    gain = jax.lax.rsqrt(jnp.maximum(_mean(jnp.square(x)) - jnp.square(mean), 0) + epsilon)
    d_gain = gain**3 * (mean * d_mean - _mean(x * dx))
    d_normed = gain * dx + d_gain * x - (d_gain * mean + gain * d_mean)
    tangent = d_normed * scale + (x - mean) * gain * d_scale + d_bias
    return _with_one_pass_sums(epsilon, *primals), tangent
