"""A stack whose activations change shape on the way, as in a hierarchical image encoder."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.core.annotations import Hidden
from jaxshard.core.capturing import is_captured
from jaxshard.layers.contract import Sums
from jaxshard.layers.remat import policy_of
from jaxshard.stack import slots
from jaxshard.stack.layer_stack import Builder, LayerStack, StackOutput


class SectionedStack(LayerStack):
    """Layers in sections, each of which is scanned or pipelined by itself.

    Only a layer that is alone in its section may change the activations' shape. A section with
    fewer layers than the pipeline has stages stays off them, and all stages share its products.

    Args:
        sections: For each, the builders of its layers. Layers that are alike share a builder.
    """

    def __init__(self, sections: Sequence[Sequence[Builder]], **options: Any) -> None:
        builders = list(itertools.chain(*sections))
        super().__init__(builders, len(builders), **options)
        self.starts = (0, *itertools.accumulate(map(len, sections)))
        self.periods = tuple(_period(list(each), max(2, self.stages)) for each in sections)

    def run_with_sums(self, hidden: Hidden, *args: Any, **kwargs: Any) -> tuple[StackOutput, Sums]:
        return self.run_sections(hidden, *args, **kwargs)[:2]

    def run_sections(
        self, hidden: Hidden, *args: Any, keep_layer_inputs: bool = False, **kwargs: Any
    ) -> tuple[StackOutput, Sums, dict[int, Hidden]]:
        """`run_with_sums`, and the output of each section's last layer, by that layer's number."""
        hidden = self.layout.constrain(jnp.asarray(hidden), "batch", "sequence")
        total, gathered, ends = Sums(), [], {}
        for (start, stop), period in zip(
            itertools.pairwise(self.starts), self.periods, strict=True
        ):
            hidden, sums, of_section = self._run_section(
                slice(start, stop), period, hidden, (args, kwargs), keep_layer_inputs
            )
            total, ends[stop - 1] = total.plus(sums), hidden
            gathered += of_section
        return self._output(hidden, gathered, keep_layer_inputs), total, ends

    def _run_section(
        self, span: slice, period: int | None, hidden: Hidden, arguments: Any, keep_inputs: bool
    ) -> tuple[Hidden, Sums, list[slots.Gathered]]:
        if period is None or is_captured(self):
            run_config = slots.RunConfig(self.layout, policy_of(self.remat), False, keep_inputs)
            return slots.run_slots([self.each_slot()[span]], hidden, arguments, run_config)
        part = jax.tree.map(lambda array: array, self)
        part.layers = nnx.List(list(part)[span])
        part.num_layers, part.period = len(part.layers), period
        part.per_layer = tuple((name, values[span]) for name, values in self.per_layer)
        hidden = self.layout.constrain(hidden, "batch", "sequence")
        return part._runner(keep_inputs)(hidden, arguments)


def _period(builders: list[Builder], fewest: int) -> int | None:
    """The shortest that repeats at least `fewest` times, else 1. None for too few layers."""
    count = len(builders)
    if count < fewest:
        return None
    periods = range(1, count // fewest + 1)
    return next((n for n in periods if builders == builders[:n] * (count // n)), 1)
