"""Dropout whose mask depends on seed, step, site, row and position, and on nothing else."""

import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxshard.core.capturing import check_not_captured
from jaxshard.core.param_spec import ParamSpec
from jaxshard.core.rng import check_rate, coordinate_hashes, fold, keeps, seed_from
from jaxshard.core.trees import jit_arrays, map_variables, named_variables
from jaxshard.layers.remat import recomputed
from jaxshard.sharding.layout import Layout, MeshLike

T = TypeVar("T")

_SEED, _STEP, _FIRST_ROW, _ROW_STRIDE, _PIECES = slice(0, 2), 2, 3, 4, 5


class DropoutState(nnx.RngState):
    """Six integers: two of seed, the step, and three that place this call's rows in the batch."""


class Dropout(nnx.Module):
    """One dropout site, for `[batch, ...]` arrays. `model.train()` and `.eval()` switch it."""

    def __init__(self, rate: float, *, rngs: nnx.Rngs, mesh: MeshLike = None) -> None:
        check_rate(rate)
        self.rate = float(rate)
        self.deterministic = False
        state = None
        if rate:
            key = rngs.dropout() if "dropout" in rngs else rngs.params()
            first = _first_state(key, Layout.of(mesh))
            state = DropoutState(first, spec=ParamSpec(first.shape, (None,)))
        self.state: Any = nnx.data(state)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Serves `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic

    @property
    def active(self) -> bool:
        return bool(self.rate) and not self.deterministic

    def draw(self, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
        """Advances the state, and returns the hashes from which `apply` makes a mask."""
        state = self.state[...]
        self.advance()
        pieces = state[_PIECES]
        example, piece = jnp.divmod(jnp.arange(shape[0], dtype=jnp.uint32), pieces)
        rows = (state[_FIRST_ROW] + example * state[_ROW_STRIDE]) * pieces + piece
        return coordinate_hashes(_step_seed(state), rows, shape)

    def advance(self) -> None:
        # Under jit, assigning to `state[...]` takes time in proportion to all that was traced.
        self.state.set_value(_next_step(self.state[...]))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.apply(x, self.draw(x.shape)) if self.active else x

    def apply(self, x: jax.Array, hashes: tuple[jax.Array, jax.Array]) -> jax.Array:
        rate = self.rate
        drop = recomputed(
            lambda x, hashes: jnp.where(keeps(hashes[0], hashes[1], rate), x / (1 - rate), 0)
        )
        return drop(x, hashes)


@jit_arrays
def _first_state(key: jax.Array, layout: Layout) -> jax.Array:
    return layout.pin(jnp.concatenate([seed_from(key), jnp.array([0, 0, 1, 1], jnp.uint32)]))


@jax.jit
def _next_step(state: jax.Array) -> jax.Array:
    return state + (jax.lax.broadcasted_iota(int, state.shape, state.ndim - 1) == _STEP)


def _step_seed(state: jax.Array) -> jax.Array:
    return fold(state[..., _SEED], state[..., _STEP, None])


def _map_states(change: Callable[[DropoutState], jax.Array], tree: T) -> T:
    return map_variables(
        lambda variable: (
            change(variable) if isinstance(variable, DropoutState) else variable.get_value()
        ),
        tree,
    )


def advance(module: nnx.Module) -> None:
    """Steps every active site, after a call that ran on a copy of the module."""
    nodes = jax.tree.leaves(module, lambda node: isinstance(node, Dropout))
    for node in {id(node): node for node in nodes}.values():
        if isinstance(node, Dropout) and node.active:
            node.advance()


def forked(tree: T) -> T:
    """A copy with a stream of its own for this step, so that it may take any number of steps."""

    def fork(variable: DropoutState) -> jax.Array:
        state = variable[...]
        return state.at[..., _SEED].set(_step_seed(state)).at[..., _STEP].set(0)

    return _map_states(fork, tree)


def apart(tree: T, number: int) -> T:
    """A copy whose masks differ from the original's, and from those of other numbers."""
    return _map_states(lambda v: v[...].at[_SEED].set(fold(v[...][_SEED], number)), tree)


def for_rows(tree: T, first: ArrayLike, stride: int = 1) -> T:
    """A copy for a call that gets only the rows `first::stride` of the present ones."""

    return _map_states(lambda variable: _for_rows(variable[...], first, stride), tree)


@jax.jit
def _for_rows(state: jax.Array, first: ArrayLike, stride: int) -> jax.Array:
    offset = state[..., _ROW_STRIDE] * jnp.asarray(first, jnp.uint32)
    return state.at[..., _FIRST_ROW].add(offset).at[..., _ROW_STRIDE].multiply(jnp.uint32(stride))


def in_pieces(tree: T, pieces: int) -> T:
    """A copy for a call in which each row is cut into several, such as an image's windows."""
    return _map_states(lambda variable: variable[...].at[..., _PIECES].multiply(pieces), tree)


def with_steps_of(tree: T, other: T) -> T:
    """A copy of `tree`'s dropout states that has taken the steps that `other`'s have."""
    return jax.tree.map(lambda own, ran: own.at[..., _STEP].set(ran[..., _STEP]), tree, other)


def reseeded(module: T, rngs: nnx.Rngs | jax.Array) -> T:
    """A copy whose masks follow from `rngs`, a key or an `nnx.Rngs`, whatever its state was."""
    check_not_captured(module, "A call with rngs", "Leave rngs out.")
    seed = seed_from(rngs.dropout() if isinstance(rngs, nnx.Rngs) else rngs)
    copy = nnx.clone(module)
    for path, variable in named_variables(copy):
        if isinstance(variable, DropoutState):
            variable.set_value(_seeded(variable[...], seed, zlib.crc32(path.encode()) >> 1))
    return copy


@jax.jit
def _seeded(state: jax.Array, seed: jax.Array, site: int) -> jax.Array:
    return state.at[_SEED].set(fold(seed, site, 0)).at[_STEP].set(0)
