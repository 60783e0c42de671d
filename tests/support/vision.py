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


def vision_config(architecture, vision=None, **more):
    more["architectures"], vision = [architecture], vision or {}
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
