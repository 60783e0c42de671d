"""T5: an encoder, and a decoder that attends to it."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.core.annotations import Config, EmbedsLike, IdsLike, MaskLike
from jaxshard.layers import KVCache, LayerStack, VocabParallelEmbedding
from jaxshard.layers.base import Normal
from jaxshard.layers.contract import Sums
from jaxshard.layers.outputs import with_sums
from jaxshard.losses.predictions import ScoredOutput
from jaxshard.models.base import ModelOptions, Wanted
from jaxshard.models.checkpoint_hooks import Tensor
from jaxshard.models.config_checks import refuse_is_causal
from jaxshard.models.language_head import LanguageHead
from jaxshard.models.naming import label_weights
from jaxshard.models.outputs import BaseModelOutput, ByLayer, Layers
from jaxshard.models.t5 import table
from jaxshard.models.t5.inputs import (
    ARGUMENTS,
    Seq2SeqInputs,
    masked_tokens,
    seq2seq_inputs,
    start_token,
)
from jaxshard.models.t5.tower import T5Tower
from jaxshard.models.text_inputs import TextInputs
from jaxshard.stack.decoding import empty_cache, run_cached
from jaxshard.stack.layer_stack import StackOutput

_TIED = "tie_word_embeddings"


class Seq2SeqOutput(ScoredOutput):
    """With labels, `logits` are computed only if they are read."""

    loss: jax.Array | None = None
    logits: jax.Array
    decoder_hidden_states: Layers = None
    decoder_attentions: Layers = None
    cross_attentions: Layers = None
    encoder_last_hidden_state: jax.Array | None = None
    encoder_hidden_states: Layers = None
    encoder_attentions: Layers = None
    loss_sum: jax.Array | None = None
    loss_count: jax.Array | None = None
    token_log_probs: jax.Array | None = None
    cache: KVCache | None = None
    sums: Sums | None = None


class T5ForConditionalGeneration(LanguageHead):
    """T5 and Flan-T5.

    Args of a call:
        input_ids, attention_mask: The encoder's; or `inputs_embeds`, or its `encoder_outputs`.
        labels: Shifted right, they are also the decoder's input, unless `decoder_input_ids` or
            `decoder_inputs_embeds` is given.
        **arguments: `decoder_attention_mask`, `cache`, `output_hidden_states`,
            `output_attentions`.
    """

    model_type, unused, float32_parts = "t5", table.UNUSED, table.FLOAT32_PARTS
    positional = ("input_ids", "attention_mask", "decoder_input_ids")
    former_names, peft_task = ("T5WithLMHeadModel",), "SEQ_2_SEQ_LM"
    generation_inputs, reads_source = ("decoder_input_ids",), True

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        refuse_is_causal(config, True, False, None)
        shared, init = self.options(options["rngs"]), Normal(config.initializer_factor)
        self.token_embedding = VocabParallelEmbedding(
            config.vocab_size,
            config.d_model,
            vocab_multiple=self.vocab_multiple,
            embedding_init=init,
            **shared,
        )
        self.encoder, self.decoder = (
            T5Tower(config, is_decoder=flag, attention=self.attention, remat=self.remat, **shared)
            for flag in (False, True)
        )
        self.output_scale = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0
        head_init = Normal(init.std * config.d_model**-0.5 / self.output_scale)
        self.build_language_head(not _has_own_head(config), head_init, shared)
        self.config.separate_head = not self.tied
        label_weights(self, self.table_for(config))

    @classmethod
    def table_for(cls, config: Config) -> dict[str, str]:
        return table.table(config.is_gated_act)

    @classmethod
    def settle_config(
        cls,
        config: Config,
        fields: Mapping[str, Any],
        read_tensors: Callable[[], Mapping[str, Any]],
    ) -> None:
        """Sets `separate_head` if the file's config unties the head, or its tensors differ."""
        tensors = read_tensors().items()
        head, *copies = (
            next((t for name, t in tensors if f".{name}".endswith(f".{module}.weight")), None)
            for module in ("lm_head", "shared", "embed_tokens")
        )
        embedding = next(filter(None, copies), None)
        config.separate_head = fields.get(_TIED) is False or (
            head is not None
            and embedding is not None
            and not np.array_equal(head.read(), embedding.read())
        )

    @classmethod
    def exported_fields(cls, config: Config, fields: dict[str, Any]) -> dict[str, Any]:
        """What a config.json needs, to mean the same in transformers 4 and 5."""
        scaled = config.scale_decoder_outputs
        kept = {key: value for key, value in fields.items() if key != "separate_head"}
        return kept | {_TIED: scaled and not _has_own_head(config), "scale_decoder_outputs": scaled}

    @classmethod
    def exported_tensors(cls, config: Config, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A tied head that is not scaled is stored as a copy, since the flag calls it untied."""
        if _has_own_head(config) or config.scale_decoder_outputs:
            return tensors
        shared = (name for name in tensors if name.endswith("shared.weight"))
        return {name.replace("shared", "lm_head"): tensors[name] for name in shared} | tensors

    def get_input_embeddings(self) -> VocabParallelEmbedding:
        return self.token_embedding

    def get_stack(self) -> LayerStack:
        """The decoder's layers, which are the ones that have a cache."""
        return self.decoder.stack

    def tied_names(self) -> dict[str, str]:
        return super().tied_names() | dict.fromkeys(table.EMBEDDING_COPIES, self.embedding_name)

    def untie(self) -> None:
        super().untie()
        self.reconfigure(separate_head=True)

    def init_cache(self, batch_size: int, capacity: int) -> KVCache:
        """An empty cache for `capacity` decoder tokens a row.

        The first call with it takes the encoder's input too, and later ones only the decoder's.
        """
        return empty_cache(self.get_stack(), batch_size, capacity)

    def encode(
        self,
        input_ids: IdsLike | None = None,
        attention_mask: MaskLike | None = None,
        *,
        inputs_embeds: EmbedsLike | None = None,
        **switches: bool,
    ) -> BaseModelOutput:
        """The encoder alone. A call takes the result as `encoder_outputs`."""
        with self.start_call() as watch:
            source = masked_tokens(self.config, input_ids, inputs_embeds, attention_mask)
        return watch.nan_if_bad(self._encode(source, self.wanted_outputs({**switches})))

    def prepare(self, **arguments: Any) -> Seq2SeqInputs:
        wanted = self.wanted_outputs(arguments, ARGUMENTS)
        return seq2seq_inputs(self.config, wanted, arguments)

    def runs_in_parts(self, inputs: Seq2SeqInputs) -> bool:
        return inputs.target.cache is None

    def run(self, inputs: Seq2SeqInputs) -> Seq2SeqOutput:
        source, target = inputs.source, inputs.target
        fields: dict[str, Any] = {}
        encoder_sums = None
        if source is not None:
            if inputs.is_encoded:
                encoded = BaseModelOutput(last_hidden_state=source.inputs_embeds)
            else:
                encoded = self._encode(source, inputs.wanted)
            fields = {f"encoder_{name}": value for name, value in encoded.items()}
            encoder_sums = fields.pop("encoder_sums", None)
            to_encoder = {"encoded": encoded.last_hidden_state, "encoded_mask": source.key_mask}
        if target.cache is None:
            stack = self._run_tower(self.decoder, target, inputs.wanted, **to_encoder)
        else:
            if source is not None:
                target = target._replace(cache=self._with_memory(target.cache, **to_encoder))
            stack, fields["cache"] = self.extend(target)
        hidden = self.decoder.after_stack(stack.hidden)
        fields |= {f"decoder_{name}": v for name, v in ByLayer.of(stack).fields(hidden).items()}
        hidden *= self.output_scale
        fields |= self.scored(hidden, hidden, target.labels, shift=False)
        fields["cross_attentions"] = stack.cross_attentions
        return with_sums(Seq2SeqOutput(**fields), encoder_sums, stack.sums)

    def next_logits(self, inputs: TextInputs) -> tuple[jax.Array, KVCache]:
        stack, cache = self.extend(inputs)
        hidden = self.decoder.after_stack(stack.hidden[:, -1:]) * self.output_scale
        return self.get_output_embeddings().attend(hidden, jnp.float32), cache

    def start_token(self) -> int:
        return start_token(self.config)

    def with_source(self, cache: KVCache, source: TextInputs) -> KVCache:
        """Runs the encoder, and stores its keys and values in an empty cache."""
        return self._with_memory(cache, self._encode(source, Wanted())[0], source.key_mask)

    def extend(self, target: TextInputs) -> tuple[StackOutput, KVCache]:
        """The decoder stack's output for new tokens, and the cache with them in it."""
        cache = target.cache
        positions = cache.length + jnp.arange(target.shape[1])
        return run_cached(
            self.decoder.stack,
            self.decoder.before_stack(target.embedded(self.token_embedding)),
            cache,
            target.key_mask,
            bias=self.decoder.positions(positions[None], jnp.arange(cache.capacity)[None]),
            encoded_mask=cache.memory.mask,
        )

    def _with_memory(
        self, cache: KVCache, encoded: jax.Array, encoded_mask: jax.Array | None
    ) -> KVCache:
        mask = jnp.ones(encoded.shape[:2], bool) if encoded_mask is None else encoded_mask
        return cache._replace(memory=self.decoder.memory_of(encoded, mask))

    def _encode(self, source: TextInputs, wanted: Wanted) -> BaseModelOutput:
        stack = self._run_tower(self.encoder, source, wanted)
        hidden = self.encoder.after_stack(stack.hidden)
        output = BaseModelOutput(last_hidden_state=hidden, **ByLayer.of(stack).fields(hidden))
        return with_sums(output, stack.sums)

    def _run_tower(
        self, tower: T5Tower, tokens: TextInputs, wanted: Wanted, **cross_inputs: jax.Array | None
    ) -> StackOutput:
        positions = tokens.position_ids
        positions = jnp.arange(tokens.shape[1])[None] if positions is None else positions
        return tower.stack.run(
            tower.before_stack(tokens.embedded(self.token_embedding)),
            tokens.key_mask,
            bias=tower.positions(positions, positions),
            keep_layer_inputs=wanted.output_hidden_states,
            output_attentions=wanted.output_attentions,
            **cross_inputs,
        )


def _has_own_head(config: Config) -> bool:
    """Whether the head is untied. Loading sets `separate_head` from the checkpoint's tensors.

    transformers 4 has one flag for two things: a tied head, and a decoder output that is scaled.
    transformers 5 always sets that flag, keeps the scaling in `scale_decoder_outputs`, and unties a
    head that differs.
    """
    return getattr(config, "separate_head", not config.scale_decoder_outputs)
