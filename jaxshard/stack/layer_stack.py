"""The layer stack: it holds layers of any kind, and chooses how they run."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxshard.core.annotations import Hidden
from jaxshard.core.capturing import SowsActivations, is_captured
from jaxshard.core.param_spec import inherit_names, spec_of, update_spec
from jaxshard.core.trees import jit_arrays, named_variables
from jaxshard.layers import dropout
from jaxshard.layers.contract import Sums
from jaxshard.layers.linear import Projection, add_narrow_kernels
from jaxshard.layers.remat import Remat, policy_of
from jaxshard.sharding.layout import Layout, MeshLike
from jaxshard.stack import slots
from jaxshard.stack.microbatches import Microbatches
from jaxshard.stack.pipeline.stages import Stages, joined, run_gpipe
from jaxshard.stack.slots import Arguments, Gathered, PerLayer, RunConfig, Slot

Builder = Callable[[nnx.Rngs], nnx.Module]


class StackOutput(NamedTuple):
    """The last layer's output, then, if asked for, a tuple with an entry for each layer."""

    hidden: Hidden
    layer_inputs: tuple[Hidden, ...] | None
    extras: tuple[Any, ...] | None  # the second result of layers that return a pair


class LayerStack(SowsActivations):
    """`num_layers` layers, each with arrays of its own. `stack[k]` is layer k, and can be replaced.

    Args:
        make_layer: Builds a layer from an `nnx.Rngs`. A layer maps `[batch, length, ...]` to the
            same shape; it may also return an extra and `Sums`, and update its own state.
            Layers of several shapes take a list of builders, which repeats or has one a layer.
        remat: What the backward pass recomputes: True or "block", "selective", "attention",
            "mlp", or a `jax.checkpoint` policy.
        per_layer: Keyword arguments that differ between layers, with a number for each layer.
        scan_layers: Stacks the layers inside each step and scans them. They then compile once,
            at the cost of a copy of the weights and some speed.
    """

    def __init__(
        self,
        make_layer: Builder | Sequence[Builder],
        num_layers: int,
        *,
        rngs: nnx.Rngs,
        mesh: MeshLike = None,
        remat: Remat = False,
        per_layer: PerLayer | None = None,
        scan_layers: bool = False,
    ) -> None:
        policy_of(remat)
        if num_layers < 1:
            raise ValueError(f"A stack needs at least one layer, not {num_layers}.")
        self.layout, self.num_layers = Layout.of(mesh), num_layers
        self.remat, self.scan_layers = remat, scan_layers
        self.per_layer = tuple((name, tuple(values)) for name, values in (per_layer or {}).items())
        for name, values in self.per_layer:
            if len(values) != num_layers:
                raise ValueError(f"{name} has {len(values)} values for {num_layers} layers.")
        builders = [make_layer] if callable(make_layer) else list(make_layer)
        if not builders or num_layers % len(builders):
            raise ValueError(
                f"A list of {len(builders)} builders cannot repeat to {num_layers} layers."
            )
        self.period = _period(builders, num_layers)
        self.microbatches: int | None = None  # None: one, or on a pipeline a good number
        self.strands = 1  # a step sets more, if it knows that rows are independent
        streams = {name: stream() for name, stream in rngs.items()}
        compiled = {id(builder): _compiled(builder, self.layout) for builder in builders}
        builders *= num_layers // len(builders)
        self.layers = nnx.List(compiled[id(each)](streams, k) for k, each in enumerate(builders))

    @property
    def stages(self) -> int:
        return self.layout.size("layers")

    def __len__(self) -> int:
        return self.num_layers

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(self.num_layers))

    def __getitem__(self, index: int | slice) -> Any:
        if not self.layers:
            raise ValueError(
                "Under 1F1B the layers lie on their stages, where embed and head cannot read them. "
                "Pass schedule='gpipe'."
            )
        return self.layers[index]

    def __setitem__(self, index: int, layer: nnx.Module) -> None:
        index = range(self.num_layers)[index]
        if (
            not isinstance(layer, nnx.Module)
            or getattr(layer, "layout", self.layout) != self.layout
        ):
            raise ValueError(
                f"Layer {index} must be an nnx.Module on the stack's mesh. Build it with "
                "mesh=stack.layout."
            )
        # It may be a clone of another layer, with that one's buffers and dropout masks.
        nnx.update(layer, jax.tree.map(jnp.copy, nnx.state(dropout.apart(layer, index))))
        adopt(layer, self.layout)
        inherit_names(layer, self.layers[index])
        self.layers[index] = layer

    def __call__(self, hidden: Hidden, *args: Any, **kwargs: Any) -> Hidden:
        """Runs the layers in turn, each with the other arguments.

        An array among those has a row for each row of `hidden`, or one row for all.
        """
        return self.run_with_sums(hidden, *args, **kwargs)[0].hidden

    def run(
        self, hidden: Hidden, *args: Any, keep_layer_inputs: bool = False, **kwargs: Any
    ) -> StackOutput:
        """`__call__`, also returning what is gathered layer by layer."""
        return self.run_with_sums(hidden, *args, keep_layer_inputs=keep_layer_inputs, **kwargs)[0]

    def run_with_sums(
        self, hidden: Hidden, *args: Any, keep_layer_inputs: bool = False, **kwargs: Any
    ) -> tuple[StackOutput, Sums]:
        """`run`, also returning the total of the `Sums` that the layers return."""
        hidden = self.layout.constrain(jnp.asarray(hidden), "batch", "sequence")
        hidden, sums, gathered = self._runner(keep_layer_inputs)(hidden, (args, kwargs))
        return self._output(hidden, gathered, keep_layer_inputs), sums

    def _runner(self, keep_inputs: bool) -> Callable[..., tuple[Hidden, Sums, list[Gathered]]]:
        """Chosen and not called, so that a traceback has no frame for the choice."""
        in_place = is_captured(self)
        scanned = self.scan_layers and not in_place
        run_config = RunConfig(self.layout, policy_of(self.remat), scanned, keep_inputs)
        if (self.layout.axes("layers") or (self.microbatches or 1) > 1) and not in_place:
            return functools.partial(self._pipelined, keep_inputs=keep_inputs)
        if scanned or self.strands > 1:
            return functools.partial(
                self._scanned if scanned else self._in_strands, run_config=run_config
            )
        # Outside jit too, each kind of layer is compiled once.
        return functools.partial(slots.run_slots, [self.each_slot()], run_config=run_config)

    def _output(self, hidden: Hidden, gathered: list[Gathered], keep_inputs: bool) -> StackOutput:
        """Also takes over the layers' new state."""
        inputs, extras, states = zip(*gathered, strict=True)
        self.keep_states(states)
        dropout.advance(self)
        has_extras = any(extra is not None for extra in extras)
        return StackOutput(hidden, inputs if keep_inputs else None, extras if has_extras else None)

    def each_slot(self) -> list[Slot]:
        """Each layer, with the arguments that are its own."""
        own = {name: np.asarray(values) for name, values in self.per_layer}
        return [Slot(layer, {n: own[n][k] for n in own}) for k, layer in enumerate(self)]

    def keep_states(self, states: Sequence[nnx.State]) -> None:
        """Takes over what a call changed in copies of the layers."""
        for layer, state in zip(self, states, strict=True):
            if state:
                nnx.update(layer, self.layout.pin_variables(state))

    def on_stages(self, remat: Remat = None) -> Stages:
        run_config = RunConfig(self.layout, policy_of(self.remat or remat), self.scan_layers)
        return Stages(list(self), dict(self.per_layer), self.period, run_config)

    def _in_strands(
        self, hidden: Hidden, arguments: Arguments, run_config: RunConfig
    ) -> tuple[Hidden, Sums, list[Gathered]]:
        """Parts of the batch go apart, so that one's exchanges hide behind another's products."""
        local = len(hidden) // self.layout.count(self.layout.dividing("batch", len(hidden)))
        count = max(n for n in range(1, self.strands + 1) if local % n == 0)
        cut = Microbatches(arguments, len(hidden), count, self.layout, strided=True)
        results = [
            slots.run_slots(
                [dropout.for_rows(self.each_slot(), *cut.rows_of(n))], part, cut[n], run_config
            )
            for n, part in enumerate(cut.split(hidden, "sequence"))
        ]
        hidden, sums, gathered = jax.tree.map(lambda *parts: jnp.stack(parts), *results)
        total = jax.tree.map(lambda each: each.sum(0), sums)
        return cut.join(hidden), total, jax.tree.map(lambda each: joined(each, cut), gathered)

    @jit_arrays
    def _scanned(
        self, hidden: Hidden, arguments: Arguments, run_config: RunConfig
    ) -> tuple[Hidden, Sums, list[Gathered]]:
        add_narrow_kernels(self)
        layers, own = list(self), dict(self.per_layer)
        numbers = slots.arrange(layers, np.arange(len(self) // self.period), self.period, True)
        runs = [[slots.stacked(layers, own, n, self.layout) for n in run] for run in numbers]
        hidden, sums, gathered = slots.run_slots(runs, hidden, arguments, run_config)
        return hidden, sums, slots.by_layer(numbers, gathered)

    @jit_arrays
    def _pipelined(
        self, hidden: Hidden, arguments: Arguments, keep_inputs: bool
    ) -> tuple[Hidden, Sums, list[Gathered]]:
        rows, count = len(hidden), self.microbatches
        if not count or rows % count:
            # Up to four a stage, which leaves the stages idle for a fifth of the time at most.
            local = rows // self.layout.count(self.layout.dividing("batch", rows))
            count = max(n for n in range(1, 4 * self.layout.size("layers") + 1) if local % n == 0)
        cut = Microbatches(arguments, rows, count, self.layout, strided=True)
        return run_gpipe(self.on_stages(), hidden, cut, keep_inputs)


def _period(builders: list[Builder], num_layers: int) -> int:
    """How many layers a scan or a stage takes together. With no pattern, they go one by one."""
    count = len(builders)
    period = min(n for n in range(1, count + 1) if builders[:n] * (count // n) == builders)
    return 1 if period == num_layers > len({*map(id, builders)}) else period


def _compiled(make_layer: Builder, layout: Layout) -> Callable[..., nnx.Module]:
    """Traced once, so that the layers are alike in all but their values."""

    @jax.jit
    def build(streams: dict[str, jax.Array], index: int) -> nnx.Module:
        keys = {name: jax.random.fold_in(key, index) for name, key in streams.items()}
        layer = make_layer(nnx.Rngs(**keys))
        adopt(layer, layout)
        return layer

    return build


def adopt(module: nnx.Module, layout: Layout) -> None:
    """Places a layer, or a part of one, as a stack stores it."""
    kernels = []
    for path, part in nnx.iter_modules(module):
        if isinstance(part, LayerStack):
            raise ValueError(f"Layer stacks do not nest, but a layer has one at {path}.")
        kernels += [id(part.kernel)] if isinstance(part, Projection) else []
    for _, variable in named_variables(module):
        value, about = variable.get_value(), spec_of(variable)
        over_stages = isinstance(variable, nnx.Param) and bool(layout.axes("layers"))
        update_spec(variable, axes=about.axes or (None,) * jnp.ndim(value), over_stages=over_stages)
        if id(variable) in kernels and (padding := layout.padding_for_stages(variable)):
            value = jnp.pad(value, padding)
            variable.set_value(value)
            update_spec(variable, trimmed=True)
        variable.set_value(layout.pin(value, *layout.storage_of(variable) or ()))
