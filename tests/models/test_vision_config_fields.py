"""Every config field that transformers reads for SAM, SAM 2 and SigLIP."""

import numpy as np
import pytest

from tests.support.config_fields import Audit, cases, unlisted
from tests.support.vision import pixels

pytestmark = pytest.mark.oracle


def inside(part, fields):
    return {f"{part}_config.{name}": value for name, value in fields.items()}


_random = np.random.default_rng(0)
LAYERS = {"hidden_size": 24, "num_attention_heads": 3, "num_hidden_layers": 1}
LAYERS |= {"hidden_act": "silu", "layer_norm_eps": 0.1}
TOWER = LAYERS | {"intermediate_size": 20}
PICTURE = {"image_size": 12, "patch_size": 4, "num_channels": 2}
PIXELS = {"pixel_values": pixels(2, 12)[:, :2]}
ENCODER = LAYERS | PICTURE | {"output_channels": 16}
GLOBAL = {"global_attn_indexes": [0], "use_rel_pos": False, "mlp_dim": 20}
PROMPTS = {
    "input_points": _random.uniform(0, 12, (2, 1, 2, 2)).astype("f"),
    "input_boxes": np.array([[[1, 2, 7, 9]], [[4, 0, 11, 5]]], "f"),
    "input_masks": _random.normal(size=(2, 1, 12, 12)).astype("f"),
}
PROMPT_ENCODER = {"hidden_size": 16, "mask_input_channels": 8, "num_point_embeddings": 5}
PROMPT_ENCODER |= {"image_size": 18, "patch_size": 6, "hidden_act": "relu", "layer_norm_eps": 0.1}
DECODER = LAYERS | {"hidden_size": 16, "num_attention_heads": 2, "mlp_dim": 20}
DECODER |= {"attention_downsample_rate": 4, "num_multimask_outputs": 2}
DECODER |= {"iou_head_depth": 4, "iou_head_hidden_dim": 8}
TEXT = TOWER | {"vocab_size": 50, "max_position_embeddings": 6, "hidden_size": 18}
HIERA = {"hidden_size": 8, "embed_dim_per_stage": [8, 12, 16, 20], "num_channels": 2}
HIERA |= {"blocks_per_stage": [1, 1, 1, 1], "num_attention_heads_per_stage": [2, 1, 1, 2]}
HIERA |= {"window_size_per_stage": [2, 4, 3, 1], "global_attention_blocks": [0]}
HIERA |= {"patch_kernel_size": [3, 4], "patch_stride": [2, 1], "patch_padding": [1, 0]}
HIERA |= {"window_positional_embedding_background_size": [2, 3]}
HIERA |= {"mlp_ratio": 0.5, "hidden_act": "silu", "layer_norm_eps": 0.1}
PYRAMID = {"backbone_channel_list": [20, 16, 12, 8], "fpn_hidden_size": 16, "fpn_padding": 1}
PYRAMID |= {"backbone_feature_sizes": [[12, 12], [6, 6], [3, 3]], "fpn_kernel_size": 3}
PYRAMID |= {"fpn_top_down_levels": [0, 1]}
DECODER2 = {name: DECODER[name] for name in DECODER.keys() - {"hidden_act", "layer_norm_eps"}}
DECODER2 |= {"num_hidden_layers": 3}
TIED = {"tie_word_embeddings": True}


def in_hiera(fields):
    return inside("vision", inside("backbone", fields))


FAMILIES = {
    "sam": [
        Audit(
            architecture="SamModel",
            batch=PIXELS | PROMPTS,
            honoured=inside("vision", ENCODER | {"num_pos_feats": 8, "mlp_ratio": 0.5})
            | inside("vision", {"window_size": 2, "qkv_bias": False, "use_abs_pos": False})
            | inside("prompt_encoder", PROMPT_ENCODER)
            | inside("mask_decoder", DECODER)
            | {"tie_word_embeddings": False},
            inert={"is_causal": True, "vision_config.is_causal": True}
            | {"mask_decoder_config.is_causal": True, "vision_config.tie_word_embeddings": False},
            refused={"prompt_encoder_config.num_point_embeddings": 2},
            elsewhere={
                "vision_config.scale": "it starts new weights",
                "output_mask_decoder_attentions": "it chooses outputs, as output_attentions does",
                "prompt_encoder_config.image_embedding_size": "it is image_size // patch_size",
            }
            | inside("vision", dict.fromkeys((*GLOBAL, "attention_dropout"), "the next audit")),
            outputs=("pred_masks", "iou_scores"),
        ),
        Audit(
            architecture="SamVisionModel",
            batch=PIXELS,
            given=ENCODER | {"window_size": 2},
            honoured=GLOBAL,
            dropout=("attention_dropout",),
            outputs=("last_hidden_state",),
        ),
    ],
    "sam2": [
        Audit(
            architecture="Sam2Model",
            batch=PROMPTS | {"pixel_values": pixels(2, 24, 15)[:, :2]},
            given=in_hiera({"model_type": "sam2_hiera_det_model", "num_query_pool_stages": 2}),
            honoured=in_hiera(HIERA)
            | inside("vision", PYRAMID)
            | inside("prompt_encoder", PROMPT_ENCODER)
            | inside("mask_decoder", DECODER2),
            inert=in_hiera({"image_size": [5, 5], "num_attention_heads": 3})
            | inside("vision", {"hidden_act": "relu", "layer_norm_eps": 0.1, "is_causal": True})
            | inside("mask_decoder", {"hidden_act": "silu", "is_causal": True})
            | in_hiera(TIED)
            | inside("vision", TIED)
            | TIED,
            refused=in_hiera({"query_stride": [2, 1], "global_attention_blocks": [1]})
            | in_hiera({"hidden_size": 12, "window_size_per_stage": [3, 4, 3, 1]})
            | inside("vision", {"fpn_stride": 2, "fpn_padding": 0, "num_feature_levels": 2})
            | inside("vision", {"fpn_top_down_levels": [2], "backbone_feature_sizes": [[12, 12]]})
            | {"prompt_encoder_config.image_size": [18, 18], "is_causal": True}
            | in_hiera({"is_causal": True}),
            elsewhere={
                "prompt_encoder_config.scale": "it starts new weights",
                "output_mask_decoder_attentions": "it chooses outputs, as output_attentions does",
                "mask_decoder_config.dynamic_multimask_*": "test_sam2.py",
                "*.num_query_pool_stages": "test_sam2.py, where the last stage is an output",
            },
            outputs=("pred_masks", "iou_scores", "object_score_logits"),
        )
    ],
    "siglip": [
        Audit(
            architecture="SiglipModel",
            batch=PIXELS | {"input_ids": _random.integers(0, 50, (2, 6))},
            honoured=inside("vision", TOWER | PICTURE)
            | inside("text", TEXT | {"projection_size": 24}),
            inert={"text_config.pad_token_id": 7, "tie_word_embeddings": True}
            | {f"{tower}_config.tie_word_embeddings": True for tower in ("text", "vision")},
            dropout=("text_config.attention_dropout", "vision_config.attention_dropout"),
            refused={"vision_config.vision_use_head": False, "is_causal": True}
            | {f"{tower}_config.is_causal": True for tower in ("text", "vision")},
            outputs=("logits_per_image", "text_embeds", "image_embeds"),
        ),
        Audit(
            architecture="SiglipForImageClassification",
            batch=PIXELS | {"labels": np.eye(2, 3, dtype="f")},
            given=inside("vision", TOWER | PICTURE),
            honoured={"num_labels": 3, "problem_type": "regression"}
            | {"vision_config.vision_use_head": False},
            refused={"is_causal": True},
            outputs=("logits", "loss"),
        ),
    ],
}


@pytest.mark.parametrize(
    "audit", cases(FAMILIES, usual=("SamVisionModel", "SiglipForImageClassification")), ids=str
)
def test_fields(audit, tmp_path):
    audit.check(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_field_is_missed(family):
    wholes = [audit for audit in FAMILIES[family] if "Vision" not in audit.architecture]
    assert unlisted(wholes) == set()
