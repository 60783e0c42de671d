"""OPT's weight table."""

from jaxshard.models.naming import nested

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
