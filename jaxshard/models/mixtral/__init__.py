"""Mixtral: Mistral with a mixture of experts for every MLP."""

from collections.abc import Callable

from flax import nnx

from jaxshard.layers import MixtureOfExperts
from jaxshard.models.decoder_heads import CausalLM, SequenceClassifier, TokenClassifier
from jaxshard.models.mistral import MistralModel
from jaxshard.models.qwen2_moe import MIXTURES, MixtureDecoder
from jaxshard.models.registry import register
from jaxshard.stack.layer_stack import Builder

_IN_FILES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


class MixtralModel(MixtureDecoder, MistralModel):
    """Mixtral with no head."""

    model_type, table = "mixtral", {**MistralModel.table, **MIXTURES}
    expert_spellings = _IN_FILES

    def layer_builders(self, dense: Callable[..., nnx.Module]) -> Builder:
        if noise := self.config.router_jitter_noise:
            raise ValueError(
                f"router_jitter_noise={noise} is not supported. It acts only in training: load "
                "with router_jitter_noise=0.0."
            )
        return lambda rngs: dense(rngs, mlp=self.build_mlp(rngs))

    def build_mlp(self, rngs: nnx.Rngs) -> MixtureOfExperts:
        config = self.config
        sizes = config.intermediate_size, config.num_local_experts
        return self.build_mixture(rngs, *sizes, activation=config.hidden_act, normalize=True)


class MixtralForCausalLM(CausalLM, base=MixtralModel):
    """Mixtral as a language model."""


class MixtralForSequenceClassification(SequenceClassifier, base=MixtralModel):
    """Mixtral with a classifier on each row's last real token."""


class MixtralForTokenClassification(TokenClassifier, base=MixtralModel):
    """Mixtral with a classifier on every token."""


register(
    MixtralForCausalLM,
    MixtralModel,
    MixtralForSequenceClassification,
    MixtralForTokenClassification,
)
