"""The call that all decoder-only models share, and their base model."""

from typing import Any, ClassVar

import jax

from jaxshard.layers.embedding import VocabParallelEmbedding
from jaxshard.layers.stack import LayerStack
from jaxshard.models.base import SingleStack
from jaxshard.models.outputs import NOT_GATHERED, BaseModelOutput, ByLayer
from jaxshard.models.text_inputs import TextInputs, text_inputs


class DecoderModel(SingleStack):
    """A decoder with or without a head, called on `[batch, length]` tokens.

    Args of a call:
        attention_mask: `[batch, length]`, 1 for real tokens; positions follow from it. Or four
            axes, added to the scores: `[batch, 1, 1, length]` on top of the causal mask, and
            `[batch, 1, length, length]` in its place.
        **arguments: `position_ids`, `inputs_embeds`, `segment_ids`, `output_hidden_states`,
            `output_attentions`; with a head, `labels`; for a language model, `logits_to_keep`;
            for GPT-2, `token_type_ids`.
    """

    positional = ("input_ids", "attention_mask")

    @property
    def decoder(self) -> "Decoder":
        raise NotImplementedError

    def prepare(self, **arguments: Any) -> TextInputs:
        wanted = self.wanted_outputs(arguments, self.decoder.arguments)
        inputs = text_inputs(self.config, self.decoder.max_positions, **arguments)
        return inputs._replace(wanted=wanted)

    def execute(self, inputs: TextInputs) -> Any:
        return self.run(inputs)  # compiled part by part, so that logits can wait to be read

    def embed(self, inputs: TextInputs) -> jax.Array:
        return self.decoder.embed(inputs)

    def get_stack(self) -> LayerStack:
        return self.decoder.stack

    def get_input_embeddings(self) -> VocabParallelEmbedding:
        return self.decoder.token_embedding

    def layer_arguments(self, inputs: TextInputs) -> dict[str, Any]:
        return {
            "attention_mask": inputs.key_mask if inputs.bias is None else inputs.bias,
            "causal": inputs.bias is None or inputs.bias.shape[2] == 1,
            "position_ids": inputs.position_ids,
            "segment_ids": inputs.segment_ids,
        }

    def head(self, hidden: jax.Array, inputs: TextInputs, by_layer: ByLayer = NOT_GATHERED) -> Any:
        hidden = self.decoder.norm(hidden)
        output = self.output_from(hidden, inputs)
        vars(output).update(by_layer.fields(hidden))
        return output

    def output_from(self, hidden: jax.Array, inputs: TextInputs) -> Any:
        """The output, from the hidden states after the final norm."""
        raise NotImplementedError


class Decoder(DecoderModel):
    """A base model. A family sets `token_embedding`, `stack` and `norm`."""

    arguments: ClassVar[tuple[str, ...]] = (
        "input_ids",
        "attention_mask",
        "position_ids",
        "inputs_embeds",
        "segment_ids",
    )
    token_embedding: VocabParallelEmbedding
    stack: LayerStack
    norm: Any

    @property
    def decoder(self) -> "Decoder":
        return self

    @property
    def max_positions(self) -> int | None:
        """The size of the position table, if the family has one."""
        return None

    def embed(self, inputs: TextInputs) -> jax.Array:
        if inputs.input_ids is None:
            return inputs.inputs_embeds.astype(self.dtype)
        return self.token_embedding(inputs.input_ids)

    def output_from(self, hidden: jax.Array, inputs: TextInputs) -> BaseModelOutput:
        return BaseModelOutput(last_hidden_state=hidden)
