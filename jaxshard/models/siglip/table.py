"""SigLIP's weight tables."""

from jaxshard.models.naming import nested

_MLP = {"mlp.fc1": "mlp.up", "mlp.fc2": "mlp.down"}
_LAYER = {
    "layer_norm1": "attention_norm",
    "self_attn.q_proj": "attention.query",
    "self_attn.k_proj": "attention.key",
    "self_attn.v_proj": "attention.value",
    "self_attn.out_proj": "attention.output",
    "layer_norm2": "mlp_norm",
    **_MLP,
}
_ENCODER = nested(_LAYER, "encoder.layers.{}.", "stack.layers.{}.")
_POOL = {
    "probe": "probe",
    "attention.in_proj_weight": "attention.qkv.kernel",
    "attention.in_proj_bias": "attention.qkv.bias",
    "attention.out_proj": "attention.output",
    "layernorm": "norm",
    **_MLP,
}
_TRANSFORMER = {
    "embeddings.patch_embedding": "patch_embedding",
    "embeddings.position_embedding.weight": "positions",
    **_ENCODER,
    "post_layernorm": "norm",
    **nested(_POOL, "head.", "pool."),
}
VISION = nested(_TRANSFORMER, "", "transformer.")
TEXT = {
    "embeddings.token_embedding": "token_embedding",
    "embeddings.position_embedding": "position_embedding",
    **_ENCODER,
    "final_layer_norm": "norm",
    "head": "projection",
}
CLASSIFIER = {**nested(VISION, "vision_model.", "vision_model."), "classifier": "classifier"}
BOTH = {
    **nested(VISION, "vision_model.", "vision_model."),
    **nested(TEXT, "text_model.", "text_model."),
    "logit_scale": "logit_scale",
    "logit_bias": "logit_bias",
}
BUFFERS = ("*embeddings.position_ids",)
LOGITS = ("logit_scale", "logit_bias")
