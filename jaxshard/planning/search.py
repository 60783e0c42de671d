"""Ranking meshes by rough arithmetic, which only decides which few are worth compiling."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxshard.core.padding import round_up
from jaxshard.planning.hardware import GPUS, HOST, USABLE_SHARE
from jaxshard.planning.outline import Outline, Stack
from jaxshard.planning.workload import AXES, Choice, Workload
from jaxshard.sharding.mesh import OUTERMOST_FIRST

_NEVER_HIDDEN = 0.25  # of the exchanges that can overlap computation
_SHORTEST_SHARD = 1024  # tokens; a ring cannot pay for itself on fewer


class Guess(NamedTuple):
    choice: Choice
    seconds: float
    memory: float


def ranked(
    workload: Workload, model: Outline, mesh: dict[str, Any] | None
) -> tuple[list[Choice], Choice]:
    """Each mesh with its best options, the most promising first, and the leanest choice of all."""
    room = USABLE_SHARE * GPUS[workload.gpu].memory

    def promise(guess: Guess) -> tuple[bool, float]:
        return (False, guess.seconds) if guess.memory <= room else (True, guess.memory)

    def guesses(sizes: dict[str, Any]) -> list[Guess]:
        return [
            Guess(choice, _seconds(workload, model, choice), _memory(workload, model, choice))
            for choice in _options(workload, sizes)
            if model.can_gather_once or not choice.gather_once
        ]

    if mesh is not None:
        by_mesh = [guesses(mesh)]
    else:
        most = min(max(stack.experts for stack in model.stacks), HOST)
        meshes = [sizes for sizes in _meshes(workload.devices) if sizes["expert"] <= most]
        meshes = [sizes for sizes in meshes if _options(workload, sizes)]
        sensible = [sizes for sizes in meshes if _is_sensible(model, Choice(**sizes))]
        by_mesh = [guesses(sizes) for sizes in sensible or meshes]
    if not all(by_mesh):
        unit = (workload.microbatches or 1) * Choice(**mesh or {}).batch_shards
        raise ValueError(
            f"A batch of {workload.batch} rows does not divide among the mesh's data, fsdp and "
            f"expert shards. Use a multiple of {unit} rows, or move devices to another axis."
        )
    best = sorted((min(each, key=promise) for each in by_mesh), key=promise)
    leanest = min(itertools.chain(*by_mesh), key=lambda guess: guess.memory)
    return [guess.choice for guess in best], leanest.choice


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _meshes(devices: int, axes: tuple[str, ...] = AXES) -> Iterator[dict[str, Any]]:
    if len(axes) == 1:
        yield {axes[0]: devices}
        return
    for size in reversed(_divisors(devices)):  # so that, among equals, the simplest axis wins
        for rest in _meshes(devices // size, axes[1:]):
            yield {axes[0]: size} | rest


def _is_sensible(model: Outline, on: Choice) -> bool:
    main = max(model.stacks, key=lambda stack: stack.parameters * stack.tokens)
    return (
        on.tensor <= min(HOST, main.heads)
        and on.pipeline <= main.layers
        and (on.context == 1 or main.tokens // on.context >= _SHORTEST_SHARD)
    )


def _options(workload: Workload, sizes: dict[str, Any]) -> list[Choice]:
    """The plainest first, so that a way to save memory is used only where it is needed."""
    on = Choice(**sizes)
    rows, left_over = divmod(workload.batch, on.batch_shards)
    counts = [] if left_over else _divisors(rows)
    remats: list[Any] = [False, True] if on.pipeline > 1 else [False, "selective", True]
    return [
        Choice(**sizes, microbatches=count, remat=remat, sequence_parallel=split, gather_once=once)
        for count in counts
        if workload.microbatches in (None, count)
        for remat in (remats if workload.remat is None else [workload.remat])
        for split in ([False, True] if on.tensor > 1 else [False])
        for once in ([False, True] if on.fsdp > 1 and count > 1 else [False])
    ]


def _tokens(workload: Workload, stack: Stack, on: Choice) -> float:
    """On one device, in one microbatch."""
    return workload.batch * stack.tokens / (on.batch_shards * on.microbatches * on.context)


def _layers(stack: Stack, on: Choice) -> int:
    return round_up(stack.layers, on.pipeline) // on.pipeline


def _held_share(stacks: Sequence[Stack], parameters: int, on: Choice) -> float:
    """What the expert axis leaves to each of its devices, of so many parameters."""
    return 1 - sum(stack.in_experts for stack in stacks) * (1 - 1 / on.expert) / parameters


def _memory(workload: Workload, model: Outline, on: Choice) -> float:
    shards = (
        on.fsdp
        * on.context
        * on.pipeline
        * on.tensor
        / _held_share(model.stacks, model.parameters, on)
    )
    per_weight = jnp.dtype(workload.param_dtype).itemsize
    plain, packed = model.parameters - model.quantized, model.quantized_bytes
    total = (per_weight * plain + packed + 12 * model.trained) / shards  # gradients and Adam
    if on.microbatches > 1 or on.pipeline > 1:  # 16-bit copies, and the gradients' running totals
        total += (2 * plain + packed + 4 * model.trained) / shards * on.fsdp**on.gather_once
    outside = model.parameters - sum(stack.parameters for stack in model.stacks)
    total += 4 * max(outside, 0) / (on.pipeline * on.tensor)  # gathered tables, their gradients
    for stack in model.stacks:
        layers, weights = _layers(stack, on), stack.parameters / stack.layers / on.tensor
        stream = 2 * stack.width / (on.tensor if on.sequence_parallel else 1)
        inside = 10 * stream + 4 * weights * stack.active / stack.parameters / stack.width
        weights *= _held_share([stack], stack.parameters, on)
        shares = {False: 1, "attention": 0.6, "selective": 0.7, "mlp": 0.3}
        share = shares.get(on.remat or ("selective" if on.pipeline > 1 else False))
        kept = stream + 2 * stack.width / on.tensor if share is None else share * inside
        waiting = layers * (2 * on.pipeline - 1) * kept
        total += _tokens(workload, stack, on) * (waiting + inside + 6 * stream) + 6 * weights
        if on.fsdp * on.context * on.pipeline * on.microbatches == 1 and not (on.remat or packed):
            total += 2 * layers * weights  # bfloat16 copies, kept for the backward pass
    return total


def _seconds(workload: Workload, model: Outline, on: Choice) -> float:
    gpu, ticks = GPUS[workload.gpu], on.microbatches + on.pipeline - 1
    forwards = 1 + (on.remat not in (False, "selective"))
    trained_share = model.trained / model.parameters

    def ring(axis: str, size: float) -> float:
        """Seconds to gather or scatter `size` bytes along an axis."""
        members, *inner = (getattr(on, a) for a in OUTERMOST_FIRST[OUTERMOST_FIRST.index(axis) :])
        stride = math.prod(inner)
        return size * (1 - 1 / members) / gpu.link(range(0, members * stride, stride))

    whole = model.parameters / (on.pipeline * on.tensor)
    held = whole * _held_share(model.stacks, model.parameters, on)
    trained = trained_share * held / on.fsdp
    gathered = 2 * held * (2 + trained_share)  # forward, backward, and the gradients
    hideable = ring("context", gathered)
    hideable += (not on.gather_once) * ring("fsdp", gathered / on.context)
    unrouted = 1 - sum(stack.in_experts for stack in model.stacks) / model.parameters
    hideable += ring("expert", 4 * trained_share * unrouted * whole / on.fsdp)
    tick = 2 * held * (forwards + 1) / gpu.memory_bandwidth
    once = ring("data", 8 * trained) + ring("pipeline", 6 * held / on.fsdp)
    once += on.gather_once * ring("fsdp", 6 * held)
    for stack in model.stacks:
        tokens, layers = _tokens(workload, stack, on), _layers(stack, on)
        padded = round_up(stack.heads, on.tensor) / stack.heads
        products = stack.active / stack.layers + padded * stack.tokens * stack.width
        passes = forwards + 1 + trained_share
        tick += 2 * passes * tokens * layers * products / on.tensor / gpu.flops
        stream = 2 * tokens * stack.width
        tick += 10 * passes * layers * stream / gpu.memory_bandwidth  # norms and residuals
        tick += ring("tensor", 4 * (forwards + 1) * layers * stream) + ring("pipeline", 16 * stream)
        tick += ring("expert", (2 * forwards + 3) * layers * stream * on.expert)
        tick += 4 * passes * stack.chosen * layers * stream / gpu.memory_bandwidth  # sorted rows
        keys = 2 * stream * on.context * max(stack.kv_heads / on.tensor, 1) / stack.heads
        hideable += ring("context", (forwards + 3) * layers * keys)
    return ticks * (tick + max(hideable - tick, _NEVER_HIDDEN * hideable)) + once
