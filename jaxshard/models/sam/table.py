"""SAM's weight tables."""

from jaxshard.models.naming import WeightTable, nested

_MLP = {"mlp.lin1": "mlp.up", "mlp.lin2": "mlp.down"}
_ENCODER_LAYER = {
    "layer_norm1": "attention_norm",
    "attn.qkv": "attention.qkv",
    "attn.proj": "attention.output",
    "attn.rel_pos_h": "attention.row_offsets",
    "attn.rel_pos_w": "attention.column_offsets",
    "layer_norm2": "mlp_norm",
    **_MLP,
}
_ENCODER = {
    "patch_embed.projection": "patch_embedding",
    "pos_embed": "positions",
    **nested(_ENCODER_LAYER, "layers.{}.", "stack.layers.{}."),
    "neck.conv1": "narrow",
    "neck.layer_norm1": "narrow_norm",
    "neck.conv2": "smooth",
    "neck.layer_norm2": "smooth_norm",
}
VISION = nested(_ENCODER, "vision_encoder.", "")

_PROMPTS = {
    "not_a_point_embed": "no_point",
    "no_mask_embed": "no_mask",
    "mask_embed.conv1": "mask_halve",
    "mask_embed.layer_norm1": "mask_halve_norm",
    "mask_embed.conv2": "mask_quarter",
    "mask_embed.layer_norm2": "mask_quarter_norm",
    "mask_embed.conv3": "mask_widen",
}
FOURIER = "shared_image_embedding.positional_embedding"
POINT_FOURIER = "prompt_encoder.shared_embedding.positional_embedding"  # usually tied to it
PROMPT_ENCODER = {  # without the point embeddings, which the generations store differently
    FOURIER: "prompt_encoder.fourier",
    POINT_FOURIER: "prompt_encoder.point_fourier",
    **nested(_PROMPTS, "prompt_encoder.", "prompt_encoder."),
}
PERCEPTRON = {"proj_in": "first", "layers.{}": "middle.{}", "proj_out": "last"}


def mask_decoder_table(attention_output: str, mlp: WeightTable) -> WeightTable:
    """The decoder's table. SAM and SAM 2 name the attention's output and the MLP differently."""
    attention = {"q_proj": "query", "k_proj": "key", "v_proj": "value", attention_output: "output"}
    block = {
        **nested(attention, "self_attn.", "among_tokens."),
        "layer_norm1": "among_tokens_norm",
        **nested(attention, "cross_attn_token_to_image.", "to_image."),
        "layer_norm2": "to_image_norm",
        **mlp,
        "layer_norm3": "mlp_norm",
        **nested(attention, "cross_attn_image_to_token.", "to_tokens."),
        "layer_norm4": "to_tokens_norm",
    }
    return {
        "iou_token": "score_token",
        "mask_tokens": "mask_tokens",
        **nested(block, "transformer.layers.{}.", "blocks.{}."),
        **nested(attention, "transformer.final_attn_token_to_image.", "to_image."),
        "transformer.layer_norm_final_attn": "to_image_norm",
        "upscale_conv1": "double",
        "upscale_layer_norm": "double_norm",
        "upscale_conv2": "quadruple",
        **nested(PERCEPTRON, "output_hypernetworks_mlps.{}.", "mask_heads.{}."),
        **nested(PERCEPTRON, "iou_prediction_head.", "score_head."),
    }


WHOLE = {
    **nested(VISION, "", "vision_encoder."),
    **PROMPT_ENCODER,
    "prompt_encoder.point_embed.{}": "prompt_encoder.kinds.{}",
    **nested(mask_decoder_table("out_proj", _MLP), "mask_decoder.", "mask_decoder."),
}
