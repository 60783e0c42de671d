"""GPT-2: learned positions under a stack of `GPTBlock`s."""

from typing import Unpack

from flax import nnx

from jaxshard.core.annotations import Config, Hidden
from jaxshard.layers import (
    Dropout,
    Embedding,
    GPTBlock,
    LayerNorm,
    LayerStack,
    VocabParallelEmbedding,
)
from jaxshard.layers.base import Normal
from jaxshard.models.base import ModelOptions
from jaxshard.models.decoder import Decoder
from jaxshard.models.decoder_heads import CausalLM, SequenceClassifier, TokenClassifier
from jaxshard.models.naming import InputsFirst, label_weights, nested
from jaxshard.models.text_inputs import TextInputs

_BLOCK = {
    "ln_1": "attention_norm",
    "attn.c_attn": InputsFirst("attention.qkv"),
    "attn.c_proj": InputsFirst("attention.output"),
    "ln_2": "mlp_norm",
    "mlp.c_fc": InputsFirst("mlp.up"),
    "mlp.c_proj": InputsFirst("mlp.down"),
}
TABLE = {
    "wte": "token_embedding",
    "wpe": "position_embedding",
    **nested(_BLOCK, "h.{}.", "stack.layers.{}."),
    "ln_f": "norm",
}
BUFFERS = ("*.attn.bias", "*.attn.masked_bias")


class GPT2Model(Decoder):
    """GPT-2 with no head. Its scores are always float32, as `reorder_and_upcast_attn` asks."""

    model_type, base_prefix, table, unused = "gpt2", "transformer", TABLE, BUFFERS
    arguments = (*Decoder.arguments, "token_type_ids")

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        if config.add_cross_attention:
            raise ValueError("add_cross_attention=True is not supported: GPT-2 is a decoder here.")
        rngs, width = options["rngs"], config.n_embd
        shared, init = self.options(rngs), Normal(config.initializer_range)
        scale = (width // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0

        def block(rngs: nnx.Rngs) -> GPTBlock:
            return GPTBlock(
                width,
                config.n_head,
                intermediate_size=config.n_inner,
                activation=config.activation_function,
                attention_dropout=config.attn_pdrop,
                hidden_dropout=config.resid_pdrop,
                norm_epsilon=config.layer_norm_epsilon,
                scale=scale,
                attention=self.attention,
                kernel_init=init,
                output_init=Normal(init.std * (2 * config.n_layer) ** -0.5),
                **self.options(rngs),
            )

        per_layer = {}
        if config.scale_attn_by_inverse_layer_idx:
            per_layer["scale"] = [scale / (layer + 1) for layer in range(config.n_layer)]
        self.token_embedding = VocabParallelEmbedding(
            config.vocab_size,
            width,
            vocab_multiple=self.vocab_multiple,
            embedding_init=init,
            **shared,
        )
        self.position_embedding = Embedding(
            config.n_positions, width, embedding_init=init, **shared
        )
        self.stack = LayerStack(
            block,
            config.n_layer,
            remat=self.remat,
            per_layer=per_layer,
            mesh=self.layout,
            rngs=rngs,
        )
        self.norm = LayerNorm(width, epsilon=config.layer_norm_epsilon, **shared)
        self.embedding_dropout = Dropout(config.embd_pdrop, rngs=rngs, mesh=self.layout)
        label_weights(self, self.table)

    @property
    def max_positions(self) -> int:
        return self.position_embedding.num_embeddings

    def embed(self, inputs: TextInputs) -> Hidden:
        hidden = super().embed(inputs) + self.position_embedding(inputs.position_ids)
        if inputs.token_type_ids is not None:
            hidden += self.token_embedding(inputs.token_type_ids)
        return self.embedding_dropout(hidden)


class GPT2LMHeadModel(CausalLM, base=GPT2Model):
    """GPT-2 as a language model."""


class GPT2ForSequenceClassification(SequenceClassifier, base=GPT2Model):
    """GPT-2 with a classifier on each row's last real token."""


class GPT2ForTokenClassification(TokenClassifier, base=GPT2Model):
    """GPT-2 with a classifier on every token."""

    score_name = "classifier"

    def has_bias(self) -> bool:
        return True
