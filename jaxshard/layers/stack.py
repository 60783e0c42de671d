"""The layer stack. It owns scanning, rematerialisation and pipelining, for any kind of layer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxshard.layers import dropout
from jaxshard.layers.contract import LayerResult, Sums, own_state
from jaxshard.parallel.layout import Layout, MeshLike
from jaxshard.parallel.pipeline import run_forward
from jaxshard.parallel.schedule import Schedule, Work, layer_slots
from jaxshard.trees import (
    hide_static,
    jit_arrays,
    map_variables,
    metadata,
    named_variables,
    show_static,
)

_REMAT = {
    False: None,
    None: None,
    True: "block",
    "block": "block",
    "attention": "attention",
    "mlp": "mlp",
}


Builder = Callable[[nnx.Rngs], nnx.Module]


class StackOutput(NamedTuple):
    """The last layer's output, then, if asked for, a tuple with an entry for each layer."""

    hidden: jax.Array
    layer_inputs: tuple[jax.Array, ...] | None
    extras: tuple[Any, ...] | None  # the second result of layers that return a pair


class _Pass(NamedTuple):
    """What running some slots gives."""

    hidden: jax.Array
    gathered: Any  # for each builder, its layers' inputs and extras by slot
    sums: Sums
    state: Any  # the layers' own


class LayerStack(nnx.Module):
    """`num_layers` layers of one shape, compiled once, their weights stacked on a first axis.

    On a pipeline mesh that axis is ordered by stage and padded to even the stages out; `slots`
    says which layer, or which repeat of a list of layers, lies where.

    Args:
        make_layer: Builds a layer from an `nnx.Rngs`. A layer maps `[batch, length, ...]` to the
            same shape; it may also return an extra and `Sums`, and update its own state.
            Layers of several shapes take a list of builders, which repeats.
        remat: Recomputes in the backward pass: True or "block", "attention", or "mlp".
        per_layer: Keyword arguments that differ between layers, with a number for each layer.
    """

    def __init__(
        self,
        make_layer: Builder | Sequence[Builder],
        num_layers: int,
        *,
        rngs: nnx.Rngs,
        mesh: MeshLike = None,
        remat: bool | str | None = False,
        per_layer: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        if remat not in _REMAT:
            raise ValueError(f"remat={remat!r}: choose False, True, 'block', 'attention' or 'mlp'.")
        if num_layers < 1:
            raise ValueError(f"A stack needs at least one layer, not {num_layers}.")
        self.layout, self.num_layers, self.remat = Layout.of(mesh), num_layers, _REMAT[remat]
        self.per_layer = tuple((name, tuple(values)) for name, values in (per_layer or {}).items())
        for name, values in self.per_layer:
            if len(values) != num_layers:
                raise ValueError(f"{name} has {len(values)} values for {num_layers} layers.")
        builders = [make_layer] if callable(make_layer) else list(make_layer)
        self.period = len(builders)
        if not builders or num_layers % self.period:
            raise ValueError(
                f"A list of {self.period} builders cannot repeat to {num_layers} layers."
            )
        self.slots = layer_slots(
            num_layers // self.period, self.stages, self.layout.pipeline_chunks
        )
        self.microbatches: int | None = None  # None: one, or on a pipeline a good number
        streams = {name: stream() for name, stream in rngs.items()}
        members = [
            build_stacked(builder, self._layers_of(member), self.layout, streams)
            for member, builder in enumerate(builders)
        ]
        self.layers: Any = members[0] if self.period == 1 else nnx.List(members)
        if self.remat in ("attention", "mlp"):
            if not any(hasattr(node, "remat_part") for _, node in nnx.iter_modules(self.layers)):
                raise ValueError(f"remat={remat!r} needs a TransformerBlock. Use remat=True.")
            self.layers.set_attributes(remat_part=self.remat)

    @property
    def stages(self) -> int:
        return self.layout.size("layers")

    def _layers_of(self, member: int) -> tuple[int, ...]:
        return tuple(-1 if slot < 0 else slot * self.period + member for slot in self.slots)

    def __len__(self) -> int:
        return self.num_layers

    def __call__(self, hidden: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        """Runs the layers in turn, each with the other arguments.

        An array among those has a row for each row of `hidden`, or one row for all.
        """
        return self.run(hidden, *args, **kwargs).hidden

    def run(
        self, hidden: jax.Array, *args: Any, keep_layer_inputs: bool = False, **kwargs: Any
    ) -> StackOutput:
        """`__call__`, also returning what is gathered layer by layer."""
        return self.run_with_sums(hidden, *args, keep_layer_inputs=keep_layer_inputs, **kwargs)[0]

    def run_with_sums(
        self, hidden: jax.Array, *args: Any, keep_layer_inputs: bool = False, **kwargs: Any
    ) -> tuple[StackOutput, Sums]:
        """`run`, also returning the total of the `Sums` that the layers return."""
        output, sums, state = self._run(hidden, (args, kwargs), keep_layer_inputs)
        if jax.tree.leaves(state):
            nnx.update(self.layers, state)
        dropout.advance(self)
        return output, sums

    def shapes_of_sums(self, hidden: jax.Array, **kwargs: Any) -> Sums:
        """Of those that the layers return. Nothing runs."""
        return jax.eval_shape(
            lambda: self._scan(self.scanned_inputs(), hidden, ((), kwargs), False).sums
        )

    @jit_arrays
    def _run(self, hidden: jax.Array, arguments: Any, keep: bool) -> tuple[StackOutput, Sums, Any]:
        hidden = self.layout.constrain(hidden, "batch", "sequence")
        if self.stages > 1 or (self.microbatches or 1) > 1:
            hidden, gathered, sums, state = self._in_microbatches(hidden, arguments, keep)
        else:
            hidden, gathered, sums, state = self._scan(
                self.scanned_inputs(), hidden, arguments, keep
            )

        def of_layer(layer: int) -> Any:
            repeat, member = divmod(layer, self.period)
            return jax.tree.map(lambda array: array[self.slots.index(repeat)], gathered[member])

        inputs, extras = zip(*map(of_layer, range(self.num_layers)), strict=True)
        output = StackOutput(
            hidden, inputs if keep else None, None if extras[0] is None else extras
        )
        return output, sums, state

    def scanned_inputs(self) -> tuple[Any, dict[str, jax.Array], jax.Array | None]:
        """What is scanned: the layers, their own arguments, and which slots hold a layer."""
        slots = np.array(self.slots)
        settings = {
            name: jnp.array(values).reshape(-1, self.period)[slots]
            for name, values in self.per_layer
        }
        layers = dropout.forked(self.layout.pin_variables(self.layers))
        return layers, settings, jnp.array(slots >= 0) if (slots < 0).any() else None

    def _scan(self, stacked: Any, hidden: jax.Array, arguments: Any, keep: bool) -> _Pass:
        args, kwargs = arguments

        @jax.named_scope("block")
        def apply(layer: Any, hidden: jax.Array, settings: Any) -> tuple[LayerResult, Any]:
            result = LayerResult.of(layer(hidden, *args, **kwargs, **settings))
            return result._replace(hidden=result.hidden.astype(hidden.dtype)), own_state(layer)

        if self.remat == "block":  # a scan keeps the compiler from undoing it, but only if alone
            apply = jax.checkpoint(apply, prevent_cse=self.period > 1)

        def step(start: jax.Array, slot: Any) -> tuple[jax.Array, Any]:
            layers, settings, filled = slot
            hidden, gathered, sums, state = start, [], Sums(), {}
            for member, layer in enumerate([layers] if self.period == 1 else layers):
                own = {name: values[member] for name, values in settings.items()}
                result, state[member] = apply(layer, hidden, own)
                gathered.append((hidden if keep else None, result.extra))
                hidden, sums = result.hidden, sums.plus(result.sums)
            if filled is not None:
                hidden = jnp.where(filled, hidden, start)
                sums = jax.tree.map(lambda each: jnp.where(filled, each, 0), sums)
            return hidden, (gathered, sums, state[0] if self.period == 1 else state)

        hidden, (gathered, sums, state) = jax.lax.scan(step, hidden, stacked)
        return _Pass(hidden, gathered, jax.tree.map(lambda each: each.sum(0), sums), state)

    def run_stages(
        self,
        hidden: jax.Array,
        work: Work,
        arguments_of: Callable[[Any], Any],
        rows_of: Callable[[Any], tuple[Any, int]],
        keep: bool = False,
        state: Any = None,
    ) -> _Pass:
        """One tick: each stage runs a chunk of its layers on its part of `[stages, rows, ...]`.

        `arguments_of(microbatch)` gives the layers' `(args, kwargs)`, and `rows_of(microbatch)`
        its first row and stride in the batch. `state` is the layers' own, after the last tick.
        """
        chunks, stacked = self.layout.pipeline_chunks, self.scanned_inputs()
        if stateful := bool(jax.tree.leaves(state)):
            nnx.update(stacked[0], state)

        @jax.named_scope("stage")
        def stage(stacked: Any, hidden: jax.Array, work: Work) -> _Pass:
            # An idle stage gets a microbatch whose masks it can read.
            chunk, microbatch = work.chunk if chunks > 1 else 0, jnp.maximum(work.microbatch, 0)
            own = jax.tree.map(lambda array: array[chunk], stacked)
            own = dropout.for_rows(own, *rows_of(microbatch))
            ran = self._scan(own, hidden, arguments_of(microbatch), keep)
            if not stateful:
                return ran._replace(state=None)

            def handed_on(old: jax.Array, new: jax.Array) -> jax.Array:
                return old.at[chunk].set(jnp.where(work.microbatch < 0, old[chunk], new))

            before, structure = jax.tree.flatten(own_state(stacked[0]))
            after = map(handed_on, before, jax.tree.leaves(ran.state))
            return ran._replace(state=jax.tree.unflatten(structure, after))

        def by_stage(array: jax.Array) -> jax.Array:
            return array.reshape(self.stages, chunks, -1, *array.shape[1:])

        axes = self.layout.axes("layers") or None
        ran = jax.vmap(stage, spmd_axis_name=axes)(jax.tree.map(by_stage, stacked), hidden, work)
        by_slot = jax.tree.map(lambda array: array.reshape(-1, *array.shape[3:]), ran.state)
        return ran._replace(state=by_slot if stateful else state)

    def _in_microbatches(self, hidden: jax.Array, arguments: Any, keep: bool) -> _Pass:
        """GPipe. With one stage it still saves memory, as each microbatch is recomputed alone."""
        rows = len(hidden)
        asked = self.microbatches
        count = asked if asked and rows % asked == 0 else self._default_microbatches(rows)

        def split(array: jax.Array) -> jax.Array:
            # Every `count`-th row, so that no row leaves the devices that hold it.
            return array.reshape(-1, count, *array.shape[1:]).swapaxes(0, 1)

        def join(array: jax.Array) -> jax.Array:
            return array.swapaxes(0, 1).reshape(rows, *array.shape[2:])

        def arguments_of(microbatch: Any) -> Any:
            def take(array: jax.Array) -> jax.Array:
                return split(array)[microbatch] if array.shape[:1] == (rows,) else array

            return show_static(jax.tree.map(take, hide_static(arguments)))

        def stages(hidden: jax.Array, state: Any, work: Work) -> Any:
            ran = self.run_stages(hidden, work, arguments_of, lambda m: (m, count), keep, state)
            return ran.hidden, ran.state, (ran.gathered, ran.sums)

        hidden, state, (gathered, sums) = run_forward(
            Schedule("gpipe", self.stages, count, self.layout.pipeline_chunks),
            self.layout,
            stages,
            self.layout.constrain(split(hidden), None, "batch", "sequence"),
            own_state(self.layers),
        )

        def by_slot(array: jax.Array) -> jax.Array:
            array = array.reshape(count, len(self.slots), *array.shape[4:])
            if array.ndim == 2:  # a scalar has no rows to join, so it counts as a sum
                return array.sum(0)
            if array.shape[2] * count != rows:
                raise ValueError(
                    f"A layer returned an array of shape {array.shape[2:]} for {rows // count} "
                    "rows, so microbatches cannot join it. Return it in a js.layers.Sums."
                )
            return jax.vmap(join, 1)(array)

        return _Pass(
            self.layout.constrain(join(hidden), "batch", "sequence"),
            jax.tree.map(by_slot, gathered),
            jax.tree.map(lambda each: each.sum((0, 1, 2)), sums),
            state,
        )

    def _default_microbatches(self, rows: int) -> int:
        """Up to four a stage, which leaves the stages idle for a fifth of the time at most."""
        local = rows // self.layout.count(self.layout.dividing("batch", rows))
        return max(count for count in range(1, 4 * self.stages + 1) if local % count == 0)


def build_stacked(
    make_layer: Builder, slots: tuple[int, ...], layout: Layout, streams: dict[str, jax.Array]
) -> Any:
    """The stacked layers, with values that depend on a layer's number and not on its slot."""

    def one(streams: dict[str, jax.Array], index: jax.Array) -> Any:
        keys = {name: jax.random.fold_in(key, index) for name, key in streams.items()}
        layer = make_layer(nnx.Rngs(**keys))
        for path, variable in named_variables(layer):
            if metadata(variable, "slots") is not None:
                raise ValueError(f"Layer stacks do not nest, but a layer has one at {path}.")
            shape = variable[...].shape
            axes = metadata(variable, "axes", (None,) * len(shape))
            true_shape = metadata(variable, "true_shape", shape)
            variable.set_metadata(axes=axes, true_shape=true_shape, slots=slots, path_in_layer=path)

        def blank_if_spare(variable: nnx.Variable) -> jax.Array:
            value = variable[...]
            return jnp.where(index < 0, 0, value) if isinstance(variable, nnx.Param) else value

        return map_variables(blank_if_spare, layer)

    def build(streams: dict[str, jax.Array]) -> Any:
        return layout.pin_variables(jax.vmap(one, (None, 0))(streams, jnp.array(slots)))

    return jax.jit(build)(streams)
