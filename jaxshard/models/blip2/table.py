"""BLIP-2's weight tables. A language model brings its own."""

from jaxshard.models.naming import WeightTable, nested

_VISION_LAYER = {
    "layer_norm1": "attention_norm",
    "self_attn.qkv": "attention.qkv",
    "self_attn.projection": "attention.output",
    "layer_norm2": "mlp_norm",
    "mlp.fc1": "mlp.up",
    "mlp.fc2": "mlp.down",
}
VISION = {
    "embeddings.class_embedding": "class_token",
    "embeddings.patch_embedding": "patch_embedding",
    "embeddings.position_embedding": "positions",
    **nested(_VISION_LAYER, "encoder.layers.{}.", "stack.layers.{}."),
    "post_layernorm": "norm",
}


def _attention(name: str, path: str) -> dict[str, str]:
    parts = {f"attention.{part}": f".{part}" for part in ("query", "key", "value")}
    return nested(parts | {"output.dense": ".output", "output.LayerNorm": "_norm"}, name, path)


def _mlp(suffix: str, path: str) -> dict[str, str]:
    return {
        f"intermediate{suffix}.dense": f"{path}.up",
        f"output{suffix}.dense": f"{path}.down",
        f"output{suffix}.LayerNorm": f"{path}_norm",
    }


_QFORMER_LAYER = {
    **_attention("attention.", "attention"),
    **_attention("crossattention.", "cross_attention"),
    **_mlp("_query", "mlp"),
    **_mlp("", "text_mlp"),
}
QFORMER_STACK = nested(_QFORMER_LAYER, "encoder.layer.{}.", "stack.layers.{}.")
QFORMER = {"layernorm": "norm", **QFORMER_STACK}


def base_table(qformer: WeightTable) -> dict[str, str]:
    """The table of `Blip2Base`, given that of its Q-Former."""
    return {
        **nested(VISION, "vision_model.", "vision_model."),
        "query_tokens": "query_tokens",
        **nested(qformer, "qformer.", "qformer."),
    }


RETRIEVAL = base_table(QFORMER) | {
    "embeddings.word_embeddings": "token_embedding",
    "embeddings.position_embeddings": "position_embedding",
    "vision_projection": "vision_projection",
    "text_projection": "text_projection",
    "itm_head": "matching_head",
}
BUFFERS = ("*embeddings.position_ids",)
# Tensors that a tower ignores when it loads from a whole model's checkpoint.
OTHER_PARTS = (
    *("query_tokens", "language_projection.*", "language_model.*", "itm_head.*"),
    *("vision_projection.*", "text_projection.*", "embeddings.*_embeddings.weight", *BUFFERS),
)
FLOAT32_PARTS = ("query_tokens", "qformer.*")
