"""Models that are an embedding, one stack of layers and a head, which a pipeline can take apart."""

from typing import Any

from jaxtyping import PyTree

from jaxshard.core.annotations import Hidden
from jaxshard.layers.outputs import with_sums
from jaxshard.models.base import PretrainedModel
from jaxshard.models.outputs import NOT_GATHERED, ByLayer
from jaxshard.stack.layer_stack import LayerStack


class SingleStack(PretrainedModel):
    """A model whose call is `head(stack(embed(inputs)), inputs)`.

    A 1F1B pipeline runs these parts itself. The inputs, which `prepare` returns, have a field
    `wanted` from `wanted_outputs`.
    """

    def embed(self, inputs: PyTree) -> Hidden:
        """What enters the first layer."""
        raise NotImplementedError

    def get_stack(self) -> LayerStack:
        raise NotImplementedError

    def layer_arguments(self, inputs: PyTree) -> dict[str, PyTree]:
        """The keyword arguments of every layer, such as masks and positions."""
        return {}

    def head(self, hidden: Hidden, inputs: PyTree, by_layer: ByLayer = NOT_GATHERED) -> Any:
        """The model's output, from the last layer's."""
        raise NotImplementedError

    def can_cut(self, inputs: PyTree) -> bool:
        """False if the output needs more of the stack than its last hidden states."""
        return not any(inputs.wanted)

    def run(self, inputs: PyTree) -> Any:
        stack = self.get_stack().run(
            self.embed(inputs),
            keep_layer_inputs=inputs.wanted.output_hidden_states,
            output_attentions=inputs.wanted.output_attentions,
            **self.layer_arguments(inputs),
        )
        return with_sums(self.head(stack.hidden, inputs, ByLayer.of(stack)), stack.sums)
