"""T5's weight table."""

from jaxshard.models.naming import nested

_ATTENTION = {"q": "query", "k": "key", "v": "value", "o": "output"}


def table(gated: bool) -> dict[str, str]:
    """The weight table. It depends on `gated`, which changes the name of the MLP's `up`."""
    mlp = {"wi_0": "gate", "wi_1" if gated else "wi": "up", "wo": "down"}

    def tower(name: str, mlp_layer: int, cross: dict[str, str]) -> dict[str, str]:
        block = {
            "0.layer_norm": "attention_norm",
            **nested(_ATTENTION, "0.SelfAttention.", "attention."),
            **cross,
            f"{mlp_layer}.layer_norm": "mlp_norm",
            **nested(mlp, f"{mlp_layer}.DenseReluDense.", "mlp."),
        }
        parts = {
            "block.0.layer.0.SelfAttention.relative_attention_bias.weight": "positions.table",
            **nested(block, "block.{}.layer.", "stack.layers.{}."),
            "final_layer_norm": "norm",
        }
        return nested(parts, f"{name}.", f"{name}.")

    cross = {
        "1.layer_norm": "cross_attention_norm",
        **nested(_ATTENTION, "1.EncDecAttention.", "cross_attention."),
    }
    ends = {"shared": "token_embedding", "lm_head": "lm_head"}
    return ends | tower("encoder", 1, {}) | tower("decoder", 2, cross)


EMBEDDING_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
UNUSED = ("*decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",)
FLOAT32_PARTS = ("*.DenseReluDense.wo.weight",)
