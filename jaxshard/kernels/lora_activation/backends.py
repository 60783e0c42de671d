"""The kernel's back ends, their self-test, and which calls they take."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxshard.core.padding import pad_axis
from jaxshard.kernels import requirements
from jaxshard.kernels.lora_activation.sharded import run, split
from jaxshard.kernels.lora_activation.spec import (
    TILE_ROWS,
    ActivationSpec,
    Operands,
    Passes,
    Results,
    reference,
)
from jaxshard.kernels.pallas import tile_side
from jaxshard.kernels.requirements import Target
from jaxshard.kernels.selection import Backend, Kernel, largest_error
from jaxshard.sharding.layout import Layout, target_device

Build = Callable[[ActivationSpec, bool], Passes]


def error(build: Build, target: Target, spec: ActivationSpec) -> float:
    """Returns the largest relative error of the results and the gradients, or NaN."""
    random, width, count = np.random.default_rng(0), 2 * spec.strip, 1 + spec.gated
    tokens = 19 * TILE_ROWS - (0 if spec.whole_tiles else 8)  # for more than one program

    def normal(*shape: int, gain: float = 1) -> Any:
        return (gain * random.normal(size=shape)).astype(spec.dtype)

    arrays = Operands(
        [normal(1, tokens, width) for _ in range(count)],
        [normal(1, tokens, spec.rank) for _ in range(count)],
        [normal(spec.rank, width, gain=spec.rank**-0.5) for _ in range(count)],
        normal(width, spec.rank, gain=spec.rank**-0.5),
    )
    hashes = (random.integers(2**32, size=s, dtype="u4") for s in ((1, tokens, 1), (1, 1, width)))
    inputs = arrays, (normal(1, tokens, width), normal(1, tokens, spec.rank))
    inputs, drawn = jax.device_put(
        (inputs, tuple(hashes) if spec.dropout_rate else None), target.device
    )

    def results(function: Callable, dtype: str) -> list[np.ndarray]:
        @jax.jit
        def both_ways(inputs: tuple) -> tuple:
            arrays, cotangent = jax.tree.map(lambda array: array.astype(dtype), inputs)
            found, pull_back = jax.vjp(lambda x: function(x._replace(hashes=drawn)), arrays)
            return found, pull_back(cotangent)

        return [np.asarray(array, np.float64) for array in jax.tree.leaves(both_ways(inputs))]

    ours = functools.partial(run, build(spec, target.interpret), Layout())
    return largest_error(
        results(ours, spec.dtype), results(functools.partial(reference, spec), "float32")
    )


LORA_ACTIVATION = Kernel[ActivationSpec, Build](
    "LoRA activation",
    [Backend("triton", f"{__package__}.triton:Triton", error, requirements.triton)],
    "An MLP's adapters on this {device} run as separate products, which is slower ({reasons}). "
    "{advice}",
)
_FEWEST_TOKENS = 256  # on a device; below, there is little traffic to save


def choose(
    layout: Layout, shape: tuple[int, ...], spec: ActivationSpec
) -> Callable[[Operands], Results] | None:
    """Returns the kernel for activations of this shape, or None if separate products must do."""
    batch, length, width = (
        size // layout.count(axes) for size, axes in zip(shape, split(layout, shape), strict=True)
    )
    rank = tile_side(spec.rank)
    # A strip's share of a sum over the columns must be much smaller than the strip.
    strip = next((n for n in (128, 64) if width % n == 0 and 4 * rank <= n), None)
    if strip is None or batch * length < _FEWEST_TOKENS or spec.dtype == "float32":
        return None
    spec = spec._replace(rank=rank, strip=strip, whole_tiles=batch * length % TILE_ROWS == 0)
    target = Target.of(target_device(layout))
    if (backend := LORA_ACTIVATION.choose(target, spec)) is None:
        return None

    def call(operands: Operands) -> Results:
        frozen, low_ranks, ups, down, hashes = operands
        low_ranks, ups = (
            [pad_axis(x, 2, rank) for x in low_ranks],
            [pad_axis(x, 0, rank) for x in ups],
        )
        padded = Operands(frozen, low_ranks, ups, pad_axis(down, 1, rank), hashes)
        hidden, low_rank = run(backend.load()(spec, target.interpret), layout, padded)
        return hidden, low_rank[..., : down.shape[1]]

    return call
