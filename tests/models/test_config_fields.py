"""Every config field that transformers reads for the text families, BLIP-2 and InstructBLIP."""

import dataclasses

import numpy as np
import pytest

from jaxshard.io.metadata.config import build_config
from tests.support import blip2, text_batch
from tests.support.config_fields import Audit, cases, unlisted
from tests.support.vision import IMAGE, QUERIES

TEXT = text_batch(rows=2, length=7)
TEXT["input_ids"][0, 2] = PAD = 5  # its embedding is read, and gets no gradient
TOKENS = {name: TEXT[name] for name in ("input_ids", "attention_mask")}
TAGGED = TEXT | {"labels": np.where(TEXT["labels"] < 0, -100, TEXT["labels"] % 3)}
ANSWERED = TEXT | {"labels": np.array([[4, -100, 8, 9, 3, 7], [6, 5, 4, 3, 9, -100]])}

# Only transformers' cache reads these, and it then disagrees with the model's own whole call.
OF_ITS_CACHE = {"sliding_window": 2, "layer_types": ["sliding_attention"] * 2}
GPT2 = {"vocab_size": 101, "n_embd": 24, "n_head": 3, "n_layer": 2, "n_positions": 9}
SUMMARY = {"type": "mean", "use_proj": False, "activation": "tanh", "proj_to_labels": False}
QWEN = {"vocab_size": 101, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2}
QWEN |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
QWEN |= {"hidden_act": "gelu", "rms_norm_eps": 0.1, "rope_theta": 50.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 3}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 8, "norm_topk_prob": True}
EXPERTS |= {"output_router_logits": True, "router_aux_loss_coef": 0.5}
AS_QWEN2 = dict.fromkeys(
    ("rope_parameters", "is_causal", "pad_token_id", "tie_word_embeddings"),
    "the audits of Qwen2 and Qwen3, of the same code",
)
YARN = {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "factor": 4.0}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 2.0}
TRAINED = {"original_max_position_embeddings": 8}
OTHER_LAYERS = {"layer_types": ["chunked_attention"] * 2}
PARTLY_ROTATED = {"partial_rotary_factor": 0.5}
OPT = {"vocab_size": 101, "hidden_size": 24, "ffn_dim": 20, "num_attention_heads": 3}
OPT |= {"num_hidden_layers": 1, "max_position_embeddings": 9}
T5 = {"vocab_size": 101, "d_model": 24, "d_kv": 4, "d_ff": 20, "num_heads": 3, "num_layers": 2}
TOWER = {"hidden_size": 24, "intermediate_size": 20, "num_attention_heads": 3}
TOWER |= {"num_hidden_layers": 2, "hidden_act": "relu", "layer_norm_eps": 0.1}
VISION = TOWER | {"image_size": 8, "patch_size": 4, "qkv_bias": False}
QFORMER = TOWER | {"hidden_size": 36, "cross_attention_frequency": 1}
QFORMER |= {"vocab_size": 60, "max_position_embeddings": 12}
PARTS = ("", "vision_config.", "qformer_config.")


def inside(part, fields):
    return {f"{part}.{name}": value for name, value in fields.items()}


FAMILIES = {
    "gpt2": [
        Audit(
            architecture="GPT2LMHeadModel",
            batch=TOKENS,
            honoured=GPT2
            | {"n_inner": 20, "activation_function": "relu", "layer_norm_epsilon": 0.1}
            | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}
            | {"tie_word_embeddings": False, "is_causal": False},
            inert=OF_ITS_CACHE
            | {"reorder_and_upcast_attn": True, "summary_first_dropout": 0.5}
            | {f"summary_{name}": value for name, value in SUMMARY.items()},
            refused={"add_cross_attention": True},
            elsewhere={"pad_token_id": "test_parity.py, where a classifier pools by it"},
        ),
        Audit(
            architecture="GPT2ForTokenClassification",
            batch=TAGGED,
            given=GPT2 | {"n_layer": 1},
            honoured={"num_labels": 3},
            inert={"token_classification_bias": False, "hidden_dropout": 0.9},
            dropout=("attn_pdrop", "embd_pdrop", "resid_pdrop", "classifier_dropout"),
            gradients=True,
        ),
    ],
    "qwen2": [
        Audit(
            architecture="Qwen2ForCausalLM",
            batch=TEXT,
            honoured=QWEN
            | SLIDING
            | {"max_window_layers": 1, "is_causal": False}
            | {"tie_word_embeddings": True, "pad_token_id": PAD, "max_position_embeddings": 4}
            | {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
            dropout=("attention_dropout",),
            refused=OTHER_LAYERS | PARTLY_ROTATED,
            elsewhere=dict.fromkeys(
                ("rope_parameters", *TRAINED), "Qwen3's audit, of the same code"
            ),
            gradients=True,
        ),
    ],
    "qwen3": [
        Audit(
            architecture="Qwen3ForTokenClassification",
            batch=TAGGED,
            honoured=QWEN
            | SLIDING
            | {"layer_types": ["sliding_attention", "full_attention"], "attention_bias": True}
            | {"rope_parameters": YARN, "max_position_embeddings": 64, "pad_token_id": PAD}
            | TRAINED
            | {"num_labels": 3, "token_classification_bias": False},
            inert={"max_window_layers": 0, "classifier_dropout": None},
            dropout=("attention_dropout", "hidden_dropout"),
            refused=OTHER_LAYERS | PARTLY_ROTATED,
            elsewhere={"tie_word_embeddings": "Qwen2's audit, of the same head"},
            gradients=True,
        ),
        Audit(
            architecture="Qwen3ForSequenceClassification",
            batch=TOKENS | {"labels": np.eye(2, 3), "attention_mask": np.ones((2, 7), int)},
            given=QWEN | {"num_labels": 3, "pad_token_id": 100},
            honoured={"problem_type": "regression", "is_causal": False},
            gradients=True,
        ),
    ],
    "qwen2_moe": [
        Audit(
            architecture="Qwen2MoeForCausalLM",
            batch=TEXT,
            honoured=QWEN
            | SLIDING
            | EXPERTS
            | {"num_experts": 4, "shared_expert_intermediate_size": 7, "qkv_bias": False}
            | {"max_window_layers": 1, "mlp_only_layers": [0], "num_hidden_layers": 3},
            outputs=("loss", "logits"),
            inert={"max_position_embeddings": 32},
            dropout=("attention_dropout",),
            refused=OTHER_LAYERS | PARTLY_ROTATED,
            elsewhere=AS_QWEN2 | {"decoder_sparse_step": "Qwen3-MoE's audit, of the same code"},
        ),
    ],
    "qwen3_moe": [
        Audit(
            architecture="Qwen3MoeForCausalLM",
            batch=TEXT,
            honoured=QWEN
            | SLIDING
            | EXPERTS
            | {"num_local_experts": 4, "attention_bias": True, "decoder_sparse_step": 2},
            outputs=("loss", "logits"),
            inert={"max_position_embeddings": 32, "layer_types": ["full_attention"] * 2},
            dropout=("attention_dropout",),
            refused=PARTLY_ROTATED,
            elsewhere=AS_QWEN2 | {"mlp_only_layers": "Qwen2-MoE's audit, of the same code"},
        ),
    ],
    "llama": [
        Audit(
            architecture="LlamaForCausalLM",
            batch=TOKENS,
            honoured=QWEN
            | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
            | {"rope_parameters": LLAMA3, "is_causal": False}
            | TRAINED,
            inert=OF_ITS_CACHE | {"pretraining_tp": 2, "max_position_embeddings": 32},
            dropout=("attention_dropout",),
            refused=PARTLY_ROTATED,
            elsewhere={"pad_token_id": "test_parity.py"},
        ),
    ],
    "opt": [
        Audit(
            architecture="OPTForCausalLM",
            batch=TEXT,
            honoured=OPT
            | {"activation_function": "gelu", "word_embed_proj_dim": 10, "enable_bias": False}
            | {"layer_norm_elementwise_affine": False, "_remove_final_layer_norm": True}
            | {"tie_word_embeddings": False, "pad_token_id": PAD, "is_causal": False},
            inert={"sliding_window": 2, "layer_types": ["sliding_attention"]},
            dropout=("dropout", "attention_dropout"),
            refused={"layerdrop": 0.1},
            elsewhere={"do_layer_norm_before": "test_opt.py"},
            gradients=True,
        ),
    ],
    "t5": [
        Audit(
            architecture="T5ForConditionalGeneration",
            batch=ANSWERED,
            honoured=T5
            | {"num_decoder_layers": 1, "layer_norm_epsilon": 0.1, "scale_decoder_outputs": False}
            | {"relative_attention_num_buckets": 4, "relative_attention_max_distance": 3}
            | {"is_gated_act": True, "dense_act_fn": "silu"}
            | {"decoder_start_token_id": 7, "pad_token_id": 6},
            inert=OF_ITS_CACHE
            | {"is_decoder": True, "is_encoder_decoder": True, "classifier_dropout": 0.5},
            dropout=("dropout_rate",),
            refused={"is_causal": False},
            elsewhere=dict.fromkeys(("feed_forward_proj", "tie_word_embeddings"), "test_t5.py"),
        ),
    ],
    "blip-2": [
        Audit(
            architecture="Blip2ForImageTextRetrieval",
            batch=blip2.prompts(),
            honoured=inside("vision_config", VISION)
            | inside("qformer_config", QFORMER | {"use_qformer_text_input": True})
            | {"num_query_tokens": QUERIES, "image_token_index": IMAGE}
            | {"image_text_hidden_size": 10},
            inert=inside("qformer_config", {"encoder_hidden_size": 7, "chunk_size_feed_forward": 3})
            | {f"{part}tie_word_embeddings": False for part in PARTS}
            | {"is_causal": False, "use_decoder_only_language_model": False},
            dropout=(
                "vision_config.attention_dropout",
                "qformer_config.attention_probs_dropout_prob",
                "qformer_config.hidden_dropout_prob",
            ),
            refused=inside("vision_config", {"is_causal": True})
            | inside("qformer_config", {"is_causal": True})
            | {"qformer_config.position_embedding_type": "relative_key"},
            elsewhere={
                "qformer_config.pad_token_id": "test_blip2.py, in the gradients of retrieval",
                "text_config.*": "the language model's own family",
            },
            outputs=("logits_per_image", "text_embeds", "image_embeds"),
        ),
    ],
}
FAMILIES["instructblip"] = [
    dataclasses.replace(
        retrieval := FAMILIES["blip-2"][0],
        architecture=blip2.INSTRUCTED,
        batch=blip2.prompts()
        | {"qformer_input_ids": blip2.instructed()["qformer_input_ids"][:, :3]},
        given=inside("text_config", OPT | {"model_type": "opt", "dropout": 0.0}),
        honoured=inside("vision_config", VISION)
        | inside("qformer_config", QFORMER)
        | {"num_query_tokens": QUERIES, "image_token_index": IMAGE},
        elsewhere=retrieval.elsewhere | {"qformer_config.pad_token_id": "test_instructblip.py"},
        outputs=("logits",),
    )
]
USUAL = ("GPT2LMHeadModel", "Qwen2ForCausalLM", "Qwen3MoeForCausalLM", "LlamaForCausalLM")
USUAL += ("T5ForConditionalGeneration", "Blip2ForImageTextRetrieval")
# Compared in test_blip2.py. Here it shows that the language model brings no further field.
CAPTIONS = Audit(
    architecture=blip2.CAPTIONS,
    batch=blip2.prompts(),
    honoured={},
    given=FAMILIES["blip-2"][0].fields | inside("text_config", OPT | {"model_type": "opt"}),
)


@pytest.mark.oracle
@pytest.mark.parametrize("audit", cases(FAMILIES, usual=USUAL), ids=str)
def test_fields_are_honoured_or_refused(audit, tmp_path):
    audit.check(tmp_path)


@pytest.mark.oracle
@pytest.mark.parametrize("family", FAMILIES)
def test_no_field_is_missed(family):
    assert unlisted(FAMILIES[family] + [CAPTIONS] * (family == "blip-2")) == set()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"is_causal": "false"}, "is_causal = 'false', which must be bool"),
        ({"is_causal": None}, "is_causal = None"),
        ({"head_dim": 8.0}, "head_dim = 8.0"),
        ({"classifier_dropout": "0.1"}, "classifier_dropout = '0.1'"),
        ({"rope_theta": "1e6"}, "rope_theta = '1e6'"),
        ({"rope_scaling": {"type": "dynamic", "factor": "2"}}, "rope_scaling has factor = '2'"),
        ({"model_type": "t5", "tie_word_embeddings": "false"}, "tie_word_embeddings = 'false'"),
        ({"model_type": "blip-2", "text_config": {"is_causal": 0}}, "is_causal = 0"),
        ({"per_layer_config": {"0": {"skip": ["mlp"]}}}, "per_layer_config"),
    ],
)
def test_what_transformers_does_not_check_is_refused_by_name(fields, message):
    with pytest.raises(ValueError, match=message):
        build_config({"model_type": "qwen2"} | fields, {})
