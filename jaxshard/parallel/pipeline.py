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

S = TypeVar("S")
T = TypeVar("T")


class _Stages:
    """Operations on `[stages, batch, length, ...]` activations, and what travels beside them."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.index = np.arange(layout.size("layers"))

    def pin(self, hidden: T, *leading: None) -> T:
        axes = (*leading, "layers", "batch", "sequence")
        return jax.tree.map(lambda array: self.layout.constrain(array, *axes), hidden)

    def zeros(self, like: T) -> T:
        shape = (len(self.index),)
        return self.pin(jax.tree.map(lambda a: jnp.zeros(shape + a.shape, a.dtype), like))

    def where(self, stages: Any, chosen: T | None, hidden: T) -> T:
        """`hidden`, with `chosen` or zeros on the given stages."""

        def pick(array: jax.Array, other: Any = 0) -> jax.Array:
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
    on = _Stages(layout)
    table = Work(*(column[: schedule.span] for column in schedule.forward))

    def tick(carry: tuple[jax.Array, S], work: Work) -> Any:
        hidden = on.feed(carry[0], work, 0, 0, inputs[jnp.maximum(work.microbatch[0], 0)])
        # Recomputed, or every tick would keep its own copy of the weights that it read.
        hidden, state, extras = jax.checkpoint(stages, prevent_cse=False)(hidden, carry[1], work)
        return (on.shift(hidden, 1), state), (on.take(hidden, schedule.stages - 1), extras)

    (_, state), (outputs, extras) = lax.scan(tick, (on.zeros(inputs[0]), state), table)
    when = np.zeros((schedule.microbatches, schedule.stages, schedule.chunks), np.int32)
    ticks, stage = np.nonzero(table.microbatch >= 0)
    when[table.microbatch[ticks, stage], stage, table.chunk[ticks, stage]] = ticks
    extras = jax.tree.map(lambda extra: extra[when, on.index[:, None]], extras)
    return layout.constrain(outputs[when[:, -1, -1]], None, "batch", "sequence"), state, extras


class _Carry(NamedTuple):
    hidden: Any
    cotangent: Any
    saved: Any  # `[ring, stages, ...]` stage inputs that wait for their backward pass
    grads: Any
    totals: Any


def run_forward_backward(
    schedule: Schedule,
    layout: Layout,
    params: T,
    *,
    embed: Callable[[T, Any], S],
    stages: Callable[[T, S, Work], S],
    head: Callable[[T, S, Any], tuple[jax.Array, Any]],
    grads: T,
    accumulate: Callable[[T, T], T],
) -> tuple[Any, T]:
    """Runs a 1F1B schedule, interleaved or not, and keeps only a ring of stage inputs.

    What travels between stages is a pytree of floating-point arrays. `embed` and `head` take a
    microbatch's number and run on all devices. `head` returns the loss and other totals. Returns
    their sums over microbatches, and `grads` with each one's added.
    """
    on = _Stages(layout)
    last_stage, last_chunk = schedule.stages - 1, schedule.chunks - 1
    ring = int(schedule.waits.max()) + 1
    one = jax.eval_shape(embed, params, 0)
    blank = functools.partial(jax.tree.map, jnp.zeros_like, one)

    def when(work: Work, stage: int, chunk: int, run: Callable[[Any], Any], otherwise: Any) -> Any:
        # This depends on the tick alone, so all devices take the same branch.
        due = (work.microbatch[stage] >= 0) & (work.chunk[stage] == chunk)
        return lax.cond(due, lambda: run(work.microbatch[stage]), lambda: otherwise)

    def forward(carry: _Carry, tick: Any, work: Work) -> _Carry:
        entering = when(work, 0, 0, lambda microbatch: embed(params, microbatch), blank())
        hidden = on.feed(carry.hidden, work, 0, 0, entering)
        saved = jax.tree.map(lambda held, new: held.at[tick % ring].set(new), carry.saved, hidden)
        saved = on.pin(saved, None)
        return carry._replace(hidden=on.shift(stages(params, hidden, work), 1), saved=saved)

    def turn(carry: _Carry, work: Work) -> tuple[_Carry, Any]:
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

    def backward(carry: _Carry, then: jax.Array, work: Work, arriving: Any) -> _Carry:
        cotangent = on.feed(carry.cotangent, work, last_stage, last_chunk, arriving)
        from_ring = jax.vmap(lambda saved, i: jax.tree.map(lambda a: a[i], saved), (1, 0))
        hidden = on.pin(from_ring(carry.saved, then % ring))
        # Never true, but it makes the recomputation wait for the head. Collectives that are free to
        # run in either order can exhaust the threads of simulated devices.
        hidden = on.where(then < -ring, cotangent, hidden)
        _, pull_back = jax.vjp(lambda p, h: stages(p, h, work), params, hidden)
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
    saved = on.pin(
        jax.tree.map(lambda a: jnp.broadcast_to(a, (ring, *a.shape)), on.zeros(one)), None
    )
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
