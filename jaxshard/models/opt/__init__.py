"""OPT: learned positions under blocks whose norms come first or, in the 350M model, last."""

import functools
from typing import Any, Unpack

import jax.numpy as jnp
from flax import nnx

from jaxshard.core.annotations import Config, Hidden
from jaxshard.layers import (
    MLP,
    Attention,
    Embedding,
    LayerNorm,
    LayerStack,
    Linear,
    TransformerBlock,
    VocabParallelEmbedding,
)
from jaxshard.layers.base import Normal
from jaxshard.models.base import ModelOptions
from jaxshard.models.decoder import Decoder
from jaxshard.models.decoder_heads import CausalLM
from jaxshard.models.naming import label_weights, nested
from jaxshard.models.registry import register
from jaxshard.models.text_inputs import TextInputs

_LAYER = {
    "self_attn_layer_norm": "attention_norm",
    "self_attn.q_proj": "attention.query",
    "self_attn.k_proj": "attention.key",
    "self_attn.v_proj": "attention.value",
    "self_attn.out_proj": "attention.output",
    "final_layer_norm": "mlp_norm",
    "fc1": "mlp.up",
    "fc2": "mlp.down",
}
_DECODER = {
    "embed_tokens": "token_embedding",
    "embed_positions": "position_embedding",
    "project_in": "widen",
    **nested(_LAYER, "layers.{}.", "stack.layers.{}."),
    "final_layer_norm": "norm",
    "project_out": "narrow",
}
TABLE = nested(_DECODER, "decoder.", "")
BUFFERS = ("*decoder.version",)

_PADDING_ROW, _FIRST_ROW = 1, 2  # of the position table


class OPTModel(Decoder):
    """OPT with no head."""

    model_type, base_prefix, table, unused = "opt", "model", TABLE, BUFFERS

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        if config.layerdrop:
            raise ValueError("Dropping whole layers is not supported. Load with layerdrop=0.0.")
        rngs, width, token_width = options["rngs"], config.hidden_size, config.word_embed_proj_dim
        shared, init = self.options(rngs), Normal(config.init_std)
        self.token_embedding = VocabParallelEmbedding(
            config.vocab_size,
            token_width,
            vocab_multiple=self.vocab_multiple,
            padding_idx=config.pad_token_id,
            embedding_init=init,
            **shared,
        )
        self.position_embedding = Embedding(
            _FIRST_ROW + config.max_position_embeddings, width, embedding_init=init, **shared
        )
        self.stack = LayerStack(
            self._block, config.num_hidden_layers, remat=self.remat, mesh=self.layout, rngs=rngs
        )
        has_norm = config.do_layer_norm_before and not config._remove_final_layer_norm
        self.norm = nnx.data(self._norm(rngs) if has_norm else None)
        self.projects = token_width != width
        if self.projects:
            projection = functools.partial(Linear, use_bias=False, kernel_init=init, **shared)
            self.widen, self.narrow = projection(token_width, width), projection(width, token_width)
        label_weights(self, self.table)

    def _norm(self, rngs: nnx.Rngs) -> LayerNorm:
        affine = self.config.layer_norm_elementwise_affine
        return LayerNorm(self.config.hidden_size, affine=affine, **self.options(rngs))

    def _block(self, rngs: nnx.Rngs) -> TransformerBlock:
        config, bias = self.config, self.config.enable_bias
        shared: dict[str, Any] = {"kernel_init": Normal(config.init_std), **self.options(rngs)}
        return TransformerBlock(
            attention_norm=self._norm(rngs),
            attention=Attention(
                config.hidden_size,
                config.num_attention_heads,
                qkv_bias=bias,
                output_bias=bias,
                causal=True,
                dropout=config.attention_dropout,
                implementation=self.attention,
                **shared,
            ),
            mlp_norm=self._norm(rngs),
            mlp=MLP(
                config.hidden_size,
                config.ffn_dim,
                activation=config.activation_function,
                use_bias=bias,
                **shared,
            ),
            dropout=config.dropout,
            norm_last=not config.do_layer_norm_before,
            **self.options(rngs),
        )

    @property
    def max_positions(self) -> int:
        return self.position_embedding.num_embeddings - _FIRST_ROW

    def embed(self, inputs: TextInputs) -> Hidden:
        tokens, rows = super().embed(inputs), inputs.position_ids + _FIRST_ROW
        if inputs.key_mask is not None:
            rows = jnp.where(inputs.key_mask, rows, _PADDING_ROW)
        return (self.widen(tokens) if self.projects else tokens) + self.position_embedding(rows)

    def finish(self, hidden: Hidden) -> Hidden:
        hidden = hidden if self.norm is None else self.norm(hidden)
        return self.narrow(hidden) if self.projects else hidden


class OPTForCausalLM(CausalLM, base=OPTModel):
    """OPT as a language model."""


register(OPTForCausalLM, OPTModel)
