"""Qwen2 and Llama: a stack of `Qwen2DecoderLayer`s."""

from typing import Any, Unpack

from flax import nnx

from jaxshard.annotations import Config
from jaxshard.layers import LayerStack, Qwen2DecoderLayer, RMSNorm, VocabParallelEmbedding
from jaxshard.layers.base import Normal
from jaxshard.models.base import ModelOptions
from jaxshard.models.decoder import Decoder
from jaxshard.models.decoder_heads import CausalLM, SequenceClassifier, TokenClassifier
from jaxshard.models.naming import label_weights
from jaxshard.models.qwen2.table import BUFFERS, TABLE

_NO_WINDOW = 2**30


class Qwen2Model(Decoder):
    """Qwen2 with no head."""

    model_type, base_prefix, table, unused = "qwen2", "model", TABLE, BUFFERS

    def __init__(self, config: Config, **options: Unpack[ModelOptions]) -> None:
        super().__init__(config, **options)
        rngs, init = options["rngs"], Normal(config.initializer_range)

        def layer(rngs: nnx.Rngs) -> Qwen2DecoderLayer:
            return Qwen2DecoderLayer(
                config.hidden_size,
                config.num_attention_heads,
                num_kv_heads=config.num_key_value_heads,
                head_dim=getattr(config, "head_dim", None),
                intermediate_size=config.intermediate_size,
                activation=config.hidden_act,
                norm_epsilon=config.rms_norm_eps,
                rope_parameters=_rope_parameters(config),
                attention_dropout=config.attention_dropout or 0.0,
                attention=self.attention,
                kernel_init=init,
                **self.layer_options(),
                **self.options(rngs),
            )

        self.token_embedding = VocabParallelEmbedding(
            config.vocab_size,
            config.hidden_size,
            vocab_multiple=self.vocab_multiple,
            padding_idx=config.pad_token_id,
            embedding_init=init,
            **self.options(rngs),
        )
        self.stack = LayerStack(
            layer,
            config.num_hidden_layers,
            remat=self.remat,
            per_layer=self.per_layer(),
            mesh=self.layout,
            rngs=rngs,
        )
        self.norm = RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, **self.options(rngs))
        label_weights(self, self.table)

    def layer_options(self) -> dict[str, Any]:
        """What a variant of this decoder passes to its layers."""
        return {}

    def per_layer(self) -> dict[str, list[int]]:
        kinds = self.config.layer_types
        windows = {"full_attention": _NO_WINDOW, "sliding_attention": self.config.sliding_window}
        for kind in kinds:
            if windows.get(kind) is None:
                raise ValueError(
                    f"layer_types has {kind!r}. Use 'full_attention', or 'sliding_attention' "
                    "together with use_sliding_window=True and a sliding_window."
                )
        return {"window": [windows[kind] for kind in kinds]} if "sliding_attention" in kinds else {}


def _rope_parameters(config: Config) -> dict[str, Any]:
    rope = dict(config.rope_parameters)
    if rope.get("rope_type") == "yarn" and rope.get("factor") is None:
        rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
    return rope


class LlamaModel(Qwen2Model):
    """Llama with no head."""

    model_type = "llama"

    def layer_options(self) -> dict[str, Any]:
        bias = self.config.attention_bias
        return {"qkv_bias": bias, "output_bias": bias, "mlp_bias": self.config.mlp_bias}

    def per_layer(self) -> dict[str, list[int]]:
        return {}


class Qwen2ForCausalLM(CausalLM, base=Qwen2Model):
    """Qwen2 as a language model."""


class Qwen2ForSequenceClassification(SequenceClassifier, base=Qwen2Model):
    """Qwen2 with a classifier on each row's last real token."""


class Qwen2ForTokenClassification(TokenClassifier, base=Qwen2Model):
    """Qwen2 with a classifier on every token."""


class LlamaForCausalLM(CausalLM, base=LlamaModel):
    """Llama as a language model."""


class LlamaForSequenceClassification(SequenceClassifier, base=LlamaModel):
    """Llama with a classifier on each row's last real token."""


class LlamaForTokenClassification(TokenClassifier, base=LlamaModel):
    """Llama with a classifier on every token."""
