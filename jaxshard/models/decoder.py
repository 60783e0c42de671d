"""The call that all decoder-only models share, and their base model."""

from typing import Any, ClassVar

import jax
from flax import nnx

from jaxshard.layers import dropout
from jaxshard.layers.embedding import VocabParallelEmbedding
from jaxshard.layers.precision import warn_if_differentiating_16_bits
from jaxshard.layers.stack import LayerStack
from jaxshard.models.base import PretrainedModel, SingleStack
from jaxshard.models.outputs import BaseModelOutput
from jaxshard.models.text_inputs import TextInputs, text_inputs


class DecoderModel(PretrainedModel, SingleStack):
    """A decoder with or without a head."""

    @property
    def decoder(self) -> "Decoder":
        raise NotImplementedError

    def __call__(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        *,
        rngs: nnx.Rngs | jax.Array | None = None,
        **arguments: Any,
    ) -> Any:
        """Runs the model on `[batch, length]` tokens, under transformers' argument names.

        Args:
            attention_mask: `[batch, length]`, 1 for real tokens; positions follow from it. Or four
                axes, added to the scores: `[batch, 1, 1, length]` on top of the causal mask, and
                `[batch, 1, length, length]` in its place.
            rngs: The dropout key for this call. The model's own random state stays as it is.
            **arguments: `position_ids`, `inputs_embeds`, `segment_ids`, `output_hidden_states`,
                `output_attentions`; with a head, `labels`; for a language model,
                `logits_to_keep`; for GPT-2, `token_type_ids`.
        """
        inputs = self.prepare(input_ids=input_ids, attention_mask=attention_mask, **arguments)
        warn_if_differentiating_16_bits(self)
        return (self if rngs is None else dropout.reseeded(self, rngs)).run(inputs)

    def has_standard_call(self) -> bool:
        return type(self).__call__ is DecoderModel.__call__

    def can_cut(self, inputs: TextInputs) -> bool:
        return not (inputs.output_hidden_states or inputs.output_attentions)

    def prepare(self, **arguments: Any) -> TextInputs:
        decoder = self.decoder
        flags = {}
        for name in ("output_hidden_states", "output_attentions"):
            wanted = arguments.pop(name, None)
            flags[name] = bool(getattr(self.config, name, False) if wanted is None else wanted)
        for name, harmless in (("use_cache", False), ("return_dict", True)):
            if arguments.get(name) == harmless:
                del arguments[name]
        arguments = {name: value for name, value in arguments.items() if value is not None}
        if unknown := [name for name in arguments if name not in decoder.arguments]:
            raise TypeError(
                f"{type(self).__name__} does not take {', '.join(unknown)}. Leave it out, or put "
                "it under batch['extra'] if it is for your loss_fn."
            )
        return text_inputs(self.config, decoder.max_positions, **arguments)._replace(**flags)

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
            "output_attentions": inputs.output_attentions,
        }

    def head(self, hidden: jax.Array, inputs: TextInputs) -> Any:
        return self.output_from(self.decoder.norm(hidden), inputs)

    def output_from(self, hidden: jax.Array, inputs: TextInputs) -> Any:
        """The output, from the hidden states after the final norm."""
        raise NotImplementedError

    def run(self, inputs: TextInputs) -> Any:
        hidden, states, attentions = self.get_stack().run(
            self.embed(inputs),
            keep_layer_inputs=inputs.output_hidden_states,
            **self.layer_arguments(inputs),
        )
        hidden = self.decoder.norm(hidden)
        output = self.output_from(hidden, inputs)
        output.hidden_states, output.attentions = states and (*states, hidden), attentions
        return output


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
