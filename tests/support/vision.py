"""Tiny vision configs and batches."""

import numpy as np
import transformers

QUERIES, IMAGE = 3, 59  # BLIP-2's queries, and their placeholder
_LAYERS = {"hidden_size": 24, "num_attention_heads": 3, "num_hidden_layers": 2}
_SIGLIP_TEXT = _LAYERS | {"intermediate_size": 20, "vocab_size": 50, "max_position_embeddings": 6}
_SIGLIP_TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
_SIGLIP_VISION = _LAYERS | {"intermediate_size": 20, "image_size": 14, "patch_size": 4}
# A grid of 5 by 5, which windows of 3 do not fill.
_SAM_VISION = _LAYERS | {"num_hidden_layers": 4, "global_attn_indexes": [1, 3], "window_size": 3}
_SAM_VISION |= {"image_size": 20, "patch_size": 4, "output_channels": 32, "num_pos_feats": 16}
_SAM_PROMPTS = {"hidden_size": 32, "image_size": 20, "patch_size": 4}
_SAM_DECODER = {
    "hidden_size": 32,
    "mlp_dim": 20,
    "num_attention_heads": 2,
    "iou_head_hidden_dim": 8,
}
# Grids of 16, 8, 4 and 2. Windows of 6 and 3 do not fill theirs, and the first stage has one head.
HIERA = {"hidden_size": 8, "embed_dim_per_stage": [8, 12, 16, 24], "blocks_per_stage": [1, 1, 3, 1]}
HIERA |= {"num_attention_heads_per_stage": [1, 3, 2, 2], "window_size_per_stage": [4, 6, 6, 3]}
HIERA |= {"global_attention_blocks": [4], "mlp_ratio": 1.5, "model_type": "sam2_hiera_det_model"}
HIERA |= {"window_positional_embedding_background_size": [3, 5]}
_SAM2_VISION = {"backbone_channel_list": [24, 16, 12, 8], "fpn_hidden_size": 32}
_SAM2_VISION |= {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]}
_SAM2_VIDEO = {"image_size": 64, "memory_attention_rope_feat_sizes": [4, 4]}
_SAM2_VIDEO |= {"memory_attention_num_layers": 1, "memory_attention_feed_forward_hidden_size": 8}
_SAM2_VIDEO |= {"memory_fuser_num_layers": 1, "memory_fuser_intermediate_dim": 8}
_SAM2_VIDEO |= {"memory_encoder_output_channels": 8, "mask_downsampler_embed_dim": 32}
_SAM2_VIDEO |= {"memory_attention_hidden_size": 32, "memory_encoder_hidden_size": 32}
_SAM2_VIDEO |= {"memory_fuser_embed_dim": 32}


def _sam2_config(architecture, hiera, **more):
    vision = _SAM2_VISION | {"backbone_config": HIERA | hiera}
    if architecture == "Sam2VisionModel":
        return transformers.Sam2VisionConfig(**vision | more)
    more |= {"vision_config": vision, "mask_decoder_config": _SAM_DECODER}
    more["prompt_encoder_config"] = {"hidden_size": 32, "image_size": 64}
    if architecture == "Sam2VideoModel":
        return transformers.Sam2VideoConfig(**_SAM2_VIDEO, **more)
    return transformers.Sam2Config(**more)


def vision_config(architecture, vision=None, **more):
    more["architectures"], vision = [architecture], vision or {}
    if architecture.startswith("Sam2"):
        return _sam2_config(architecture, vision, **more)
    if architecture == "SamVisionModel":
        return transformers.SamVisionConfig(**_SAM_VISION | vision, **more)
    if architecture == "SamModel":
        parts = {"prompt_encoder_config": _SAM_PROMPTS, "mask_decoder_config": _SAM_DECODER}
        return transformers.SamConfig(vision_config=_SAM_VISION | vision, **parts, **more)
    if architecture == "SiglipVisionModel":
        return transformers.SiglipVisionConfig(**_SIGLIP_VISION | vision, **more)
    if architecture == "SiglipTextModel":
        return transformers.SiglipTextConfig(**_SIGLIP_TEXT, **more)
    towers = {"text_config": _SIGLIP_TEXT, "vision_config": _SIGLIP_VISION | vision}
    return transformers.SiglipConfig(**towers, **more)


def blip2_config(architecture, text_config, vision=None, qformer=None, **more):
    own = _LAYERS | {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 4}
    own |= {"intermediate_size": 20, "vocab_size": 60, "max_position_embeddings": 12}
    own |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    kind = transformers.InstructBlipConfig
    if architecture.startswith("Blip2"):
        own["use_qformer_text_input"] = "Retrieval" in architecture
        kind, more = transformers.Blip2Config, more | {"image_text_hidden_size": 10}
    return kind(
        vision_config=_SIGLIP_VISION | {"image_size": 8} | (vision or {}),
        qformer_config=own | (qformer or {}),
        text_config=text_config,
        architectures=[architecture],
        **{"num_query_tokens": QUERIES, "image_token_index": IMAGE} | more,
    )


def pixels(rows, height, width=None):
    return np.random.default_rng(0).normal(size=(rows, 3, height, width or height)).astype("f")
