"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxshard.layers.base import Normal
from jaxshard.models.decoder_heads import CausalLM, SequenceClassifier, TokenClassifier
from jaxshard.models.naming import InputsFirst, nested
from jaxshard.models.qwen2 import Qwen2Model
from jaxshard.models.qwen2_moe import MixtureDecoder
from jaxshard.models.registry import register

# The experts lie in memory as in the file: inputs first, and each gate beside its up.
_LAYER = {
    "self_attn.sinks": "attention.sinks",
    "mlp.router": "mlp.router",
    "mlp.experts.gate_up_proj": InputsFirst("mlp.experts_in.kernel"),
    "mlp.experts.gate_up_proj_bias": "mlp.experts_in.bias",
    "mlp.experts.down_proj": InputsFirst("mlp.experts_out.kernel"),
    "mlp.experts.down_proj_bias": "mlp.experts_out.bias",
}
TABLE = {**Qwen2Model.table, **nested(_LAYER, "layers.{}.", "stack.layers.{}.")}


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU:
    """A swish of the gate times one plus the up, after cutting both off at `limit`."""

    alpha: float
    limit: float

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        # `minimum` would halve the gradient at the limit, which 16-bit values often hit exactly.
        gate = jnp.where(gate > self.limit, self.limit, gate)
        up = jnp.where(abs(up) > self.limit, self.limit * jnp.sign(up), up)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (1 + up)


class GptOssModel(MixtureDecoder):
    """gpt-oss with no head."""

    model_type, table, keeps_experts_fused = "gpt_oss", TABLE, True
    overflows_float16 = True

    def build_layer(self, rngs: nnx.Rngs, **more: Any) -> nnx.Module:
        config, init = self.config, Normal(self.config.initializer_range)
        experts = self.build_mixture(
            rngs,
            config.intermediate_size,
            config.num_local_experts,
            normalize=True,
            paired_activation=ClampedSwiGLU(config.swiglu_alpha, config.swiglu_limit),
            use_bias=True,
        )
        biases = dict.fromkeys(("qkv_bias", "output_bias"), config.attention_bias)
        return super().build_layer(rngs, mlp=experts, sink_init=init, **biases | more)


class GptOssForCausalLM(CausalLM, base=GptOssModel):
    """gpt-oss as a language model."""


class GptOssForSequenceClassification(SequenceClassifier, base=GptOssModel):
    """gpt-oss with a classifier on each row's last real token."""


class GptOssForTokenClassification(TokenClassifier, base=GptOssModel):
    """gpt-oss with a classifier on every token."""


register(
    GptOssForCausalLM, GptOssModel, GptOssForSequenceClassification, GptOssForTokenClassification
)
