"""GPT-2's weight table."""

from jaxshard.models.naming import InputsFirst, nested

_BLOCK = {
    "ln_1": "attention_norm",
    "attn.c_attn": InputsFirst("attention.qkv"),
    "attn.c_proj": InputsFirst("attention.output"),
    "ln_2": "mlp_norm",
    "mlp.c_fc": InputsFirst("mlp.up"),
    "mlp.c_proj": InputsFirst("mlp.down"),
}
TABLE = {
    "wte": "token_embedding",
    "wpe": "position_embedding",
    **nested(_BLOCK, "h.{}.", "stack.layers.{}."),
    "ln_f": "norm",
}
BUFFERS = ("*.attn.bias", "*.attn.masked_bias")
