"""Executing a pipeline schedule in ordinary jit code.

Activations carry a leading axis of stages, split over the pipeline axis, and move on by a roll.
Nothing here branches on the stage: collectives inside such a branch give wrong results or hang.
Idle stages work on zeros instead.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshard.parallel.layout import Layout
from jaxshard.parallel.schedule import Schedule, Work

T = TypeVar("T")


class _Stages:
    """Operations on `[stages, batch, length, ...]` activations."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.index = np.arange(layout.size("layers"))

    def pin(self, hidden: jax.Array) -> jax.Array:
        return self.layout.constrain(hidden, "layers", "batch", "sequence")

    def zeros(self, like: Any) -> jax.Array:
        return self.pin(jnp.zeros((len(self.index), *like.shape), like.dtype))

    def where(self, stages: Any, chosen: Any, hidden: jax.Array) -> jax.Array:
        return self.pin(jnp.where(stages.reshape(-1, *[1] * (hidden.ndim - 1)), chosen, hidden))

    def feed(self, hidden: jax.Array, work: Work, stage: int, chunk: int, new: Any) -> jax.Array:
        """Hands `new` to `stage` if it is on `chunk`, and zeros to the idle stages."""
        hidden = self.where((self.index == stage) & (work.chunk == chunk), new[None], hidden)
        return self.where(work.microbatch < 0, 0, hidden)

    def take(self, hidden: jax.Array, stage: int) -> jax.Array:
        """One stage's activations, on every stage."""
        alone = self.where(self.index != stage, 0, hidden)
        return self.layout.constrain(alone.sum(0), "batch", "sequence")

    def shift(self, hidden: jax.Array, direction: int) -> jax.Array:
        return self.pin(jnp.roll(hidden, direction, axis=0))


def _busy(work: Work) -> Work:
    """Gives idle stages a microbatch whose masks they can read."""
    return Work(jnp.maximum(work.microbatch, 0), work.chunk)  # type: ignore[arg-type]


def run_forward(
    schedule: Schedule,
    layout: Layout,
    stages: Callable[[jax.Array, Work], tuple[jax.Array, T]],
    inputs: jax.Array,
) -> tuple[jax.Array, T]:
    """Sends `[microbatches, rows, ...]` inputs through the stages. Autodiff makes this GPipe.

    Returns the outputs, and whatever else the stages return as `[microbatches, stages, chunks]`.
    """
    on = _Stages(layout)
    table = Work(*(column[: schedule.span] for column in schedule.forward))

    def tick(hidden: jax.Array, work: Work) -> tuple[jax.Array, Any]:
        hidden = on.feed(hidden, work, 0, 0, inputs[_busy(work).microbatch[0]])
        # Recomputed, or every tick would keep its own copy of the weights that it read.
        hidden, extras = jax.checkpoint(stages, prevent_cse=False)(hidden, _busy(work))
        return on.shift(hidden, 1), (on.take(hidden, schedule.stages - 1), extras)

    _, (outputs, extras) = lax.scan(tick, on.zeros(inputs[0]), table)
    when = np.zeros((schedule.microbatches, schedule.stages, schedule.chunks), np.int32)
    ticks, stage = np.nonzero(table.microbatch >= 0)
    when[table.microbatch[ticks, stage], stage, table.chunk[ticks, stage]] = ticks
    extras = jax.tree.map(lambda extra: extra[when, on.index[:, None]], extras)
    return layout.constrain(outputs[when[:, -1, -1]], None, "batch", "sequence"), extras


class _Carry(NamedTuple):
    hidden: jax.Array
    cotangent: jax.Array
    saved: jax.Array  # `[ring, stages, ...]` stage inputs that wait for their backward pass
    grads: Any
    totals: Any


def run_forward_backward(
    schedule: Schedule,
    layout: Layout,
    params: T,
    *,
    embed: Callable[[T, Any], jax.Array],
    stages: Callable[[T, jax.Array, Work], jax.Array],
    head: Callable[[T, jax.Array, Any], tuple[jax.Array, Any]],
    grads: T,
    accumulate: Callable[[T, T], T],
) -> tuple[Any, T]:
    """Runs a 1F1B schedule, interleaved or not, and keeps only a ring of stage inputs.

    `embed` and `head` take a microbatch's number and run on all devices. `head` returns the loss
    and other totals. Returns their sums over microbatches, and `grads` with each one's added.
    """
    on = _Stages(layout)
    last_stage, last_chunk = schedule.stages - 1, schedule.chunks - 1
    ring = int(schedule.waits.max()) + 1
    one = jax.eval_shape(embed, params, 0)
    blank = functools.partial(jnp.zeros, one.shape, one.dtype)

    def when(work: Work, stage: int, chunk: int, run: Callable[[Any], Any], otherwise: Any) -> Any:
        # This depends on the tick alone, so all devices take the same branch.
        due = (work.microbatch[stage] >= 0) & (work.chunk[stage] == chunk)
        return lax.cond(due, lambda: run(work.microbatch[stage]), lambda: otherwise)

    def forward(carry: _Carry, tick: Any, work: Work) -> _Carry:
        entering = when(work, 0, 0, lambda microbatch: embed(params, microbatch), blank())
        hidden = on.feed(carry.hidden, work, 0, 0, entering)
        saved = carry.saved.at[tick % ring].set(hidden)
        saved = layout.constrain(saved, None, "layers", "batch", "sequence")
        return carry._replace(hidden=on.shift(stages(params, hidden, _busy(work)), 1), saved=saved)

    def turn(carry: _Carry, work: Work) -> tuple[_Carry, jax.Array]:
        def run(microbatch: Any) -> Any:
            totals, (grads, cotangent) = jax.value_and_grad(head, (0, 1), has_aux=True)(
                params,
                on.take(carry.hidden, 0),
                microbatch,  # the roll took it to stage 0
            )
            summed = jax.tree.map(jnp.add, carry.totals, totals)
            return accumulate(carry.grads, grads), summed, cotangent

        unchanged = (carry.grads, carry.totals, blank())
        grads, totals, cotangent = when(work, last_stage, last_chunk, run, unchanged)
        return carry._replace(grads=grads, totals=totals), cotangent

    def backward(carry: _Carry, then: jax.Array, work: Work, arriving: jax.Array) -> _Carry:
        cotangent = on.feed(carry.cotangent, work, last_stage, last_chunk, arriving)
        hidden = on.pin(jax.vmap(lambda saved, i: saved[i], (1, 0))(carry.saved, then % ring))
        # Never true, but it makes the recomputation wait for the head. Collectives that are free to
        # run in either order can exhaust the threads of simulated devices.
        hidden = on.where(then < -ring, cotangent, hidden)
        _, pull_back = jax.vjp(lambda p, h: stages(p, h, _busy(work)), params, hidden)
        stage_grads, cotangent = pull_back(cotangent)
        grads, cotangent = accumulate(carry.grads, stage_grads), on.shift(cotangent, -1)

        def into_embedding(microbatch: Any) -> Any:
            _, pull_back = jax.vjp(lambda p: embed(p, microbatch), params)
            return accumulate(grads, *pull_back(on.take(cotangent, last_stage)))

        grads = when(work, 0, 0, into_embedding, grads)
        return carry._replace(cotangent=cotangent, grads=grads)

    def step(forwards: bool, backwards: bool, carry: _Carry, row: Any) -> tuple[_Carry, None]:
        tick, forward_work, backward_work, waits = row
        arriving = blank()
        if forwards:
            carry = forward(carry, tick, forward_work)
        if forwards and backwards:
            carry, arriving = turn(carry, forward_work)
        if backwards:
            carry = backward(carry, tick - waits, backward_work, arriving)
        return carry, None

    totals = jax.tree.map(jnp.zeros_like, jax.eval_shape(head, params, one, 0))
    saved = jnp.broadcast_to(on.zeros(one), (ring, schedule.stages, *one.shape))
    saved = layout.constrain(saved, None, "layers", "batch", "sequence")
    carry = _Carry(on.zeros(one), on.zeros(one), saved, grads, totals)
    ticks = np.arange(schedule.ticks, dtype=np.int32)
    rows = (ticks, schedule.forward, schedule.backward, schedule.waits)
    for forwards, backwards, phase in (
        (True, False, ticks[: schedule.backward_start]),
        (True, True, ticks[schedule.backward_start : schedule.span]),
        (False, True, ticks[schedule.span :]),
    ):
        part = jax.tree.map(lambda column, phase=phase: column[phase], rows)
        carry, _ = lax.scan(functools.partial(step, forwards, backwards), carry, part)
    return carry.totals, carry.grads
