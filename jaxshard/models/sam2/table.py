"""SAM 2's weight tables."""

from jaxshard.models.naming import nested
from jaxshard.models.sam.table import PERCEPTRON, PROMPT_ENCODER, mask_decoder_table

_BLOCK = {
    "layer_norm1": "attention_norm",
    "attn.qkv": "attention.qkv",
    "attn.proj": "attention.output",
    "proj": "shortcut",
    "layer_norm2": "mlp_norm",
    "mlp.proj_in": "mlp.up",
    "mlp.proj_out": "mlp.down",
}
VISION = {
    "backbone.patch_embed.projection": "patch_embedding",
    "backbone.pos_embed": "background_positions",
    "backbone.pos_embed_window": "window_positions",
    **nested(_BLOCK, "backbone.blocks.{}.", "stack.layers.{}."),
    "neck.convs.{}": "laterals.{}",
}
_MASK_DECODER = {
    **mask_decoder_table("o_proj", nested(PERCEPTRON, "mlp.", "mlp.")),
    "obj_score_token": "object_token",
    **nested(PERCEPTRON, "pred_obj_score_head.", "object_head."),
    "conv_s0": "narrow_finest",
    "conv_s1": "narrow_finer",
}
WHOLE = {
    **nested(VISION, "vision_encoder.", "vision_encoder."),
    "no_memory_embedding": "no_memory",
    **PROMPT_ENCODER,
    "prompt_encoder.point_embed": "prompt_encoder.kinds",
    **nested(_MASK_DECODER, "mask_decoder.", "mask_decoder."),
}
VIDEO = (  # what only tracking reads
    "memory_*",
    "mask_downsample.*",
    "no_memory_positional_encoding",
    "no_object_pointer",
    "object_pointer_proj.*",
    "occlusion_spatial_embedding_parameter",
    "temporal_positional_encoding_projection_layer.*",
)
