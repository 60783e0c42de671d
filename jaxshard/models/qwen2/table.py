"""The weight table of Qwen2 and Llama."""

from jaxshard.models.naming import nested

_LAYER = {
    "input_layernorm": "attention_norm",
    "self_attn.q_proj": "attention.query",
    "self_attn.k_proj": "attention.key",
    "self_attn.v_proj": "attention.value",
    "self_attn.o_proj": "attention.output",
    "post_attention_layernorm": "mlp_norm",
    "mlp.gate_proj": "mlp.gate",
    "mlp.up_proj": "mlp.up",
    "mlp.down_proj": "mlp.down",
}
TABLE = {
    "embed_tokens": "token_embedding",
    **nested(_LAYER, "layers.{}.", "stack.layers.{}."),
    "norm": "norm",
}
BUFFERS = ("*rotary_emb.inv_freq", "*rotary_emb.cos_cached", "*rotary_emb.sin_cached")
