"""Qwen2-MoE and Qwen1.5-MoE: Qwen2's decoder, with experts for the MLP of some layers or all."""

from collections.abc import Callable
from typing import Any

from flax import nnx

from jaxshard.core.errors import check_count
from jaxshard.layers import MixtureOfExperts
from jaxshard.layers.base import Normal
from jaxshard.models.decoder_heads import CausalLM, SequenceClassifier, TokenClassifier
from jaxshard.models.naming import nested
from jaxshard.models.qwen2 import Qwen2Model
from jaxshard.models.registry import register
from jaxshard.stack.layer_stack import Builder

# Files may also hold the experts one by one.
_MIXTURE = {
    "gate": "router",
    "experts.gate_up_proj": "experts_in.kernel",
    "experts.down_proj": "experts_out.kernel",
    **{f"shared_expert.{part}_proj": f"shared.{part}" for part in ("gate", "up", "down")},
    "shared_expert_gate": "shared_gate",
}
MIXTURES = nested(_MIXTURE, "layers.{}.mlp.", "stack.layers.{}.mlp.")


class MixtureDecoder(Qwen2Model):
    """The base of every decoder that has mixtures of experts for MLPs."""

    routes = True

    def build_mixture(
        self, rngs: nnx.Rngs, size: int, num_experts: int, **more: Any
    ) -> MixtureOfExperts:
        """Experts that are `size` wide. `more` holds further arguments of `MixtureOfExperts`."""
        config = self.config
        return MixtureOfExperts(
            config.hidden_size,
            size,
            num_experts=num_experts,
            top_k=config.num_experts_per_tok,
            kernel_init=Normal(config.initializer_range),
            num_layers=config.num_hidden_layers,
            **more,
            **self.options(rngs),
        )

    def per_layer(self) -> dict[str, list[int]]:
        return super().per_layer() | {"layer_index": list(range(self.config.num_hidden_layers))}


class Qwen2MoeModel(MixtureDecoder):
    """Qwen2-MoE with no head."""

    model_type, table = "qwen2_moe", {**Qwen2Model.table, **MIXTURES}

    def layer_builders(self, dense: Callable[..., nnx.Module]) -> list[Builder]:
        config, count = self.config, self.config.num_hidden_layers
        check_count("decoder_sparse_step", config.decoder_sparse_step)

        def sparse(rngs: nnx.Rngs) -> nnx.Module:
            return dense(rngs, mlp=self.build_mlp(rngs))

        def is_sparse(number: int) -> bool:
            in_step = (number + 1) % config.decoder_sparse_step == 0
            return in_step and config.num_experts > 0 and number not in config.mlp_only_layers

        return [sparse if is_sparse(number) else dense for number in range(count)]

    def build_mlp(self, rngs: nnx.Rngs) -> MixtureOfExperts:
        config = self.config
        sizes = config.moe_intermediate_size, config.num_experts
        kind = {"activation": config.hidden_act, "normalize": config.norm_topk_prob}
        return self.build_mixture(rngs, *sizes, shared_size=self.shared_size(), **kind)

    def shared_size(self) -> int | None:
        return self.config.shared_expert_intermediate_size

    def layer_options(self) -> dict[str, Any]:
        return {"qkv_bias": self.config.qkv_bias}


class Qwen2MoeForCausalLM(CausalLM, base=Qwen2MoeModel):
    """Qwen2-MoE as a language model."""


class Qwen2MoeForSequenceClassification(SequenceClassifier, base=Qwen2MoeModel):
    """Qwen2-MoE with a classifier on each row's last real token."""


class Qwen2MoeForTokenClassification(TokenClassifier, base=Qwen2MoeModel):
    """Qwen2-MoE with a classifier on every token."""


register(
    Qwen2MoeForCausalLM,
    Qwen2MoeModel,
    Qwen2MoeForSequenceClassification,
    Qwen2MoeForTokenClassification,
)
