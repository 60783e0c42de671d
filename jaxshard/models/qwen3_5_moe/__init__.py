"""Qwen3.5-MoE as a text model: Qwen3.5's layers, with Qwen2-MoE's experts for every MLP."""

from flax import nnx

from jaxshard.layers import MixtureOfExperts
from jaxshard.models.decoder_heads import CausalLM
from jaxshard.models.qwen2_moe import MIXTURES, MixtureDecoder
from jaxshard.models.qwen3_5 import Qwen3_5ForCausalLM, Qwen3_5TextModel
from jaxshard.models.registry import register


class Qwen3_5MoeTextModel(MixtureDecoder, Qwen3_5TextModel):
    """Qwen3.5-MoE's text model with no head."""

    model_type, table = "qwen3_5_moe_text", {**Qwen3_5TextModel.table, **MIXTURES}
    fixed_fields = Qwen3_5TextModel.fixed_fields | {
        "norm_topk_prob": (True,),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([], None),
    }

    def build_mlp(self, rngs: nnx.Rngs) -> MixtureOfExperts:
        config = self.config
        sizes = config.moe_intermediate_size, config.num_experts
        kind = {"activation": config.hidden_act, "normalize": True}
        shared = config.shared_expert_intermediate_size
        return self.build_mixture(rngs, *sizes, shared_size=shared, **kind)


class Qwen3_5MoeForCausalLM(CausalLM, base=Qwen3_5MoeTextModel):
    """Qwen3.5-MoE as a language model."""

    carried = Qwen3_5ForCausalLM.carried


register(Qwen3_5MoeForCausalLM, Qwen3_5MoeTextModel)
