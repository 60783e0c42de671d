"""A family from outside the package, built from public names alone."""

import jax
import transformers

import jaxshard as js


class GatedConfig(transformers.LlamaConfig):
    model_type = "gated"


class GatedLayer(js.layers.Qwen2DecoderLayer):
    """A Llama layer whose input is scaled by a learned gain, split along an axis of its own.

    It adds a penalty on what it reads to the loss, and counts each feature's positive entries.
    """

    def __init__(self, config, **options):
        sizes = {
            "num_kv_heads": config.num_key_value_heads,
            "intermediate_size": config.intermediate_size,
        }
        super().__init__(
            config.hidden_size, config.num_attention_heads, qkv_bias=False, **sizes, **options
        )
        self.penalty = getattr(config, "penalty", 0.0)
        ones = jax.nn.initializers.ones
        self.gain = self.parameter(ones, (config.hidden_size,), ("gains",), options["rngs"])

    def __call__(self, hidden, *args, **inputs):
        hidden *= self.read(self.gain)[None, None]
        result = super().__call__(hidden, *args, **inputs)
        sums = js.layers.Sums(loss=self.penalty * (hidden**2).sum(), signs=(hidden > 0).sum((0, 1)))
        return *(result if isinstance(result, tuple) else [result]), sums


_LAYER = {
    "gain": "gain",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "mlp_norm",
    **{
        f"self_attn.{ours[0]}_proj": f"attention.{ours}"
        for ours in ("query", "key", "value", "output")
    },
    **{f"mlp.{name}_proj": f"mlp.{name}" for name in ("gate", "up", "down")},
}


class GatedModel(js.models.Decoder):
    model_type, base_prefix = "gated", "model"
    table = js.models.nested(_LAYER, "layers.{}.", "stack.layers.{}.")
    table |= {"embed_tokens": "token_embedding", "norm": "norm"}

    def __init__(self, config, **options):
        super().__init__(config, **options)
        rngs, shared = options["rngs"], self.options(options["rngs"])
        self.token_embedding = js.layers.VocabParallelEmbedding(
            config.vocab_size, config.hidden_size, **shared
        )
        self.stack = js.layers.LayerStack(
            lambda rngs: GatedLayer(config, **self.options(rngs)),
            config.num_hidden_layers,
            remat=self.remat,
            mesh=self.layout,
            rngs=rngs,
        )
        self.norm = js.layers.RMSNorm(config.hidden_size, **shared)
        js.models.label_weights(self, self.table)


class GatedForCausalLM(js.models.CausalLM, base=GatedModel):
    pass


js.register(GatedForCausalLM, GatedModel, config=GatedConfig, axes={"gains": "tensor"})
