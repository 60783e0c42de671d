"""Running a pipeline schedule, tick by tick, in ordinary jit code.

Activations carry a leading axis of stages, split over the pipeline axis, and move on by a roll.
Nothing here branches on the stage: collectives inside such a branch give wrong results or hang.
Idle stages work on zeros instead.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from jaxshard.sharding.layout import Layout
from jaxshard.stack.pipeline.schedule import Schedule, Work

S = TypeVar("S")
T = TypeVar("T")


class _StageAxis:
    """Operations along the first axis of pytrees of `[stages, batch, length, ...]` arrays."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.index = np.arange(layout.size("layers"))

    def pin(self, hidden: T, *leading: None) -> T:
        axes = (*leading, "layers", "batch", "sequence")
        return jax.tree.map(lambda array: self.layout.constrain(array, *axes), hidden)

    def zeros(self, like: T) -> T:
        shape = (len(self.index),)
        return self.pin(jax.tree.map(lambda a: jnp.zeros(shape + a.shape, a.dtype), like))

    def where(self, stages: Array | np.ndarray, chosen: T | None, hidden: T) -> T:
        """`hidden`, with `chosen` (or zeros, for None) on the stages where `stages` is true."""

        def pick(array: jax.Array, other: ArrayLike = 0) -> jax.Array:
            return jnp.where(stages.reshape(-1, *[1] * (array.ndim - 1)), other, array)

        return self.pin(jax.tree.map(pick, hidden, *[chosen] * (chosen is not None)))

    def feed(self, hidden: T, work: Work, stage: int, chunk: int, new: T) -> T:
        """Hands `new` to `stage` if it is on `chunk`, and zeros to the idle stages."""
        new = jax.tree.map(lambda array: array[None], new)
        hidden = self.where((self.index == stage) & (work.chunk == chunk), new, hidden)
        return self.where(work.microbatch < 0, None, hidden)

    def take(self, hidden: T, stage: int) -> T:
        """One stage's activations, on every stage."""
        alone = self.where(self.index != stage, None, hidden)
        return jax.tree.map(lambda a: self.layout.constrain(a.sum(0), "batch", "sequence"), alone)

    def shift(self, hidden: T, direction: int) -> T:
        """Sends each stage's arrays to the next one, or with -1 to the one before."""
        return self.pin(jax.tree.map(lambda array: jnp.roll(array, direction, axis=0), hidden))


def run_forward(
    schedule: Schedule,
    layout: Layout,
    stages: Callable[[jax.Array, S, Work], tuple[jax.Array, S, T]],
    inputs: jax.Array,
    state: S,
) -> tuple[jax.Array, S, T]:
    """Sends `[microbatches, rows, ...]` inputs through the stages. Autodiff makes this GPipe.

    Returns the outputs, the state after the last tick, and whatever else the stages return, as
    `[microbatches, stages, chunks]`.
    """
    axis = _StageAxis(layout)
    table = Work(*(column[: schedule.span] for column in schedule.forward))

    def tick(carry: tuple[jax.Array, S], work: Work) -> PyTree:
        hidden = axis.feed(carry[0], work, 0, 0, inputs[jnp.maximum(work.microbatch[0], 0)])
        # Recomputed, or every tick would keep its own copy of the weights that it read.
        hidden, state, extras = jax.checkpoint(stages, prevent_cse=False)(hidden, carry[1], work)
        return (axis.shift(hidden, 1), state), (axis.take(hidden, schedule.stages - 1), extras)

    (_, state), (outputs, extras) = lax.scan(tick, (axis.zeros(inputs[0]), state), table)
    when = np.zeros((schedule.microbatches, schedule.stages, schedule.chunks), np.int32)
    ticks, stage = np.nonzero(table.microbatch >= 0)
    when[table.microbatch[ticks, stage], stage, table.chunk[ticks, stage]] = ticks
    extras = jax.tree.map(lambda extra: extra[when, axis.index[:, None]], extras)
    return layout.constrain(outputs[when[:, -1, -1]], None, "batch", "sequence"), state, extras


class Parts(NamedTuple):
    """A model, cut for 1F1B. What travels between stages is a pytree of floating-point arrays."""

    embed: Callable[..., PyTree]  # (params, microbatch) -> activations, on all devices
    forward: Callable[..., PyTree]  # (activations, state, work) -> (activations, state, residuals)
    backward: Callable[..., PyTree]  # (cotangent, residuals, grads, work) -> (cotangent, grads)
    head: Callable[..., PyTree]  # (params, activations, microbatch) -> totals, the loss first
    accumulate: Callable[..., PyTree]  # adds gradients of `params`


class _Carry(NamedTuple):
    hidden: PyTree
    cotangent: PyTree
    ring: PyTree  # a ring buffer of the residuals that wait for their backward pass
    state: PyTree
    end_grads: PyTree  # of the embedding and the head
    stage_grads: PyTree
    totals: PyTree


class _Tick(NamedTuple):
    """The work of one direction, forward or backward."""

    now: Work
    phase: Work  # the work at every tick of this phase: warm-up, steady state or cool-down


def _due(work: Work, stage: int, chunk: int) -> np.ndarray:
    """Whether the stage has a microbatch for that chunk."""
    return (work.microbatch[..., stage] >= 0) & (work.chunk[..., stage] == chunk)


def run_forward_backward(
    schedule: Schedule, layout: Layout, parts: Parts, params: T, grads: tuple[T, T], state: S
) -> tuple[PyTree, tuple[T, T], S]:
    """Runs a 1F1B schedule, interleaved or not. `params` are those of the embedding and the head.

    `grads` has zeros for those and for the stages' parameters. Returns the head's totals and the
    gradients, both summed over the microbatches, and the stages' state after the last tick.
    """
    axis = _StageAxis(layout)
    last_stage, last_chunk = schedule.stages - 1, schedule.chunks - 1
    places = int(schedule.waits.max()) + 1
    activations = jax.eval_shape(parts.embed, params, 0)
    zeros = functools.partial(jax.tree.map, jnp.zeros_like, activations)

    def when(
        work: _Tick, stage: int, chunk: int, run: Callable[..., PyTree], otherwise: PyTree
    ) -> PyTree:
        """`run(microbatch)` if that stage is on that chunk."""
        # This depends on the tick alone, so all devices take the same branch.
        due = _due(work.now, stage, chunk)
        share = _due(work.phase, stage, chunk).mean()
        if share in (0, 1):  # a GPU waits for its host at every branch
            return run(work.now.microbatch[stage]) if share else otherwise
        with jax.named_scope(f"in_{round(100 * share)}_percent_of_ticks"):  # the planner reads it
            return lax.cond(due, lambda: run(work.now.microbatch[stage]), lambda: otherwise)

    def forward(carry: _Carry, tick: Array, work: _Tick) -> _Carry:
        entering = when(work, 0, 0, lambda microbatch: parts.embed(params, microbatch), zeros())
        hidden = axis.feed(carry.hidden, work.now, 0, 0, entering)
        hidden, state, residuals = parts.forward(hidden, carry.state, work.now)
        put = functools.partial(lax.dynamic_update_index_in_dim, index=tick % places, axis=1)
        ring = jax.tree.map(put, carry.ring, residuals)
        return carry._replace(hidden=axis.shift(hidden, 1), ring=ring, state=state)

    def head_and_loss(carry: _Carry, work: _Tick) -> tuple[_Carry, PyTree]:
        def run(microbatch: Array) -> PyTree:
            def loss(params: T, hidden: PyTree) -> PyTree:
                totals = parts.head(params, hidden, microbatch)
                return totals[0], totals

            hidden = axis.take(carry.hidden, 0)  # where the roll took it
            (grads, cotangent), totals = jax.grad(loss, (0, 1), has_aux=True)(params, hidden)
            summed = jax.tree.map(jnp.add, carry.totals, totals)
            return parts.accumulate(carry.end_grads, grads), summed, cotangent

        unchanged = (carry.end_grads, carry.totals, zeros())
        grads, totals, cotangent = when(work, last_stage, last_chunk, run, unchanged)
        return carry._replace(end_grads=grads, totals=totals), cotangent

    def backward(carry: _Carry, then: jax.Array, work: _Tick, arriving: PyTree) -> _Carry:
        cotangent = axis.feed(carry.cotangent, work.now, last_stage, last_chunk, arriving)
        take = jax.vmap(functools.partial(lax.dynamic_index_in_dim, keepdims=False))
        residuals = jax.tree.map(lambda ring: take(ring, then % places), carry.ring)
        cotangent, stage_grads = parts.backward(cotangent, residuals, carry.stage_grads, work.now)
        cotangent = axis.shift(cotangent, -1)

        def into_embedding(microbatch: Array) -> PyTree:
            _, pull_back = jax.vjp(lambda params: parts.embed(params, microbatch), params)
            return parts.accumulate(carry.end_grads, *pull_back(axis.take(cotangent, last_stage)))

        end_grads = when(work, 0, 0, into_embedding, carry.end_grads)
        return carry._replace(cotangent=cotangent, end_grads=end_grads, stage_grads=stage_grads)

    def step(forwards: bool, backwards: bool, part: PyTree, carry: _Carry, row: PyTree) -> PyTree:
        tick, waits, arriving = row[0], row[3], zeros()
        forward_work, backward_work = map(_Tick, row[1:3], part[1:3])
        if forwards:
            carry = forward(carry, tick, forward_work)
        if forwards and backwards:
            carry, arriving = head_and_loss(carry, forward_work)
        if backwards:
            carry = backward(carry, tick - waits, backward_work, arriving)
        return carry, None

    totals = jax.tree.map(jnp.zeros_like, jax.eval_shape(parts.head, params, activations, 0))
    idle = Work(*(column[0] for column in schedule.forward))
    residuals = jax.eval_shape(parts.forward, axis.zeros(activations), state, idle)[2]
    ring = jax.tree.map(lambda a: jnp.zeros((a.shape[0], places, *a.shape[1:]), a.dtype), residuals)
    carry = _Carry(axis.zeros(activations), axis.zeros(activations), ring, state, *grads, totals)
    ticks = np.arange(schedule.ticks, dtype=np.int32)
    # An idle backward pass takes the last forward pass's residuals and chunk. They go together, so
    # its zero cotangent gives zeros, and never NaN.
    latest, idles = np.minimum(ticks, schedule.span - 1), schedule.backward.microbatch < 0
    chunks = np.where(idles, schedule.forward.chunk[latest], schedule.backward.chunk)
    waits = np.where(idles, (ticks - latest)[:, None], schedule.waits)
    rows = (ticks, schedule.forward, schedule.backward._replace(chunk=chunks), waits)
    for forwards, backwards, phase in (
        (True, False, ticks[: schedule.backward_start]),
        (True, True, ticks[schedule.backward_start : schedule.span]),
        (False, True, ticks[schedule.span :]),
    ):
        part = jax.tree.map(lambda column, phase=phase: column[phase], rows)
        carry, _ = lax.scan(functools.partial(step, forwards, backwards, part), carry, part)
    return carry.totals, (carry.end_grads, carry.stage_grads), carry.state
