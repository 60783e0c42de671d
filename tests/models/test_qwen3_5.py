"""Qwen3.5's text models beside PyTorch: on every axis, packed, decoding, and by config field."""

import numpy as np
import pytest
from flax import nnx

import jaxshard as js
from tests.support import (
    CONTEXT,
    EXPERTS,
    PIPELINED,
    SHARDED,
    UNEVEN,
    assert_close,
    config_for,
    loss_and_grads,
    mesh_of,
    oracle,
    shard_shapes,
    text_batch,
    wide,
)
from tests.support.config_fields import Audit, unlisted

pytestmark = pytest.mark.oracle

DENSE, SPARSE = "Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"
KINDS = ["linear_attention", "full_attention"]
DEEP = {"num_hidden_layers": 5, "layer_types": (KINDS * 3)[:5]}


@pytest.mark.parametrize(
    ("architecture", "config", "mesh", "loading", "options"),
    [
        wide(DENSE, {}, SHARDED, {}, {}),
        wide(DENSE, {}, UNEVEN, {"remat": True}, {}),
        wide(DENSE, {}, "tensor=4", {"sequence_parallel": True, "remat": "selective"}, {}),
        wide(DENSE, DEEP, PIPELINED, {}, {"microbatches": 2}),
        wide(DENSE, DEEP, "pipeline=2,context=2", {"scan_layers": True}, {"microbatches": 2}),
        wide(SPARSE, {}, EXPERTS, {}, {}),
        wide(SPARSE, {}, "pipeline=2,context=2", {}, {"microbatches": 2, "schedule": "gpipe"}),
    ],
)
def test_loss_and_every_gradient_on_a_mesh(architecture, config, mesh, loading, options):
    theirs, folder = oracle.checkpoint(architecture, **config)
    model, batch = js.from_pretrained(folder, mesh=mesh_of(mesh), **loading), text_batch()
    assert_close(loss_and_grads(model, batch, **options), oracle.loss_and_grads(theirs, batch))


@pytest.mark.parametrize(
    ("mesh", "seed"), [(CONTEXT, 0), *(wide(m, s) for m in (CONTEXT, None) for s in range(1, 9))]
)
def test_packed_documents_longer_than_a_chunk(mesh, seed):
    theirs, folder = oracle.checkpoint(DENSE)
    lengths = [70, 2, 68, 11]  # the third lies on both ranks
    alone = text_batch(len(lengths), max(lengths), seed)["input_ids"]
    mask = np.arange(max(lengths))[None] < np.array(lengths)[:, None]
    ids, segments = alone[mask][None], np.repeat([1, 2, 3, 4], lengths)[None]
    model = js.from_pretrained(folder, mesh=mesh_of(mesh))
    if mesh:
        assert shard_shapes(model.get_stack()[0].attention.qkv.kernel[...]) == {(8, 56)}
    batch = {"input_ids": ids, "segment_ids": segments, "labels": ids}
    batch = {name: array.repeat(2, 0) for name, array in batch.items()}
    separate = {"input_ids": alone, "attention_mask": mask, "labels": np.where(mask, alone, -100)}
    assert_close(loss_and_grads(model, batch), oracle.loss_and_grads(theirs, separate))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("architecture", "mesh", "beams"),
    [
        (DENSE, None, 3),
        (DENSE, PIPELINED, 1),
        (DENSE, "context=2,tensor=3", 2),
        (SPARSE, EXPERTS, 2),
    ],
)
def test_generating_from_prompts_padded_on_either_side(architecture, mesh, beams):
    theirs, folder = oracle.checkpoint(architecture)
    ids = text_batch(2, 6)["input_ids"]
    mask = np.arange(6) >= np.array([[0], [4]])
    options = {"num_beams": beams, "max_new_tokens": 5, "eos_token_id": None, "pad_token_id": 0}
    expected = oracle.call(theirs.generate, {"input_ids": ids, "attention_mask": mask}, **options)
    model = js.from_pretrained(folder, mesh=mesh_of(mesh))
    on_the_right = [np.stack([array[0], np.roll(array[1], 2)]) for array in (ids, mask)]
    for prompts in ((ids, mask), on_the_right):
        assert js.generate(model, *prompts, **options)[:, 6:].tolist() == expected[:, 6:].tolist()


@pytest.mark.wide
def test_outputs_by_layer():
    theirs, folder = oracle.checkpoint(DENSE)
    batch = {"input_ids": text_batch(2)["input_ids"]}
    batch |= {"output_hidden_states": True, "output_attentions": True}
    found, expected = js.from_pretrained(folder)(**batch), oracle.call(theirs, batch)
    assert_close(list(found.hidden_states), list(map(oracle.numpy, expected.hidden_states)))
    assert_close(list(found.attentions), list(map(oracle.numpy, expected.attentions)))


TEXT = text_batch(rows=2, length=7)
TEXT["input_ids"][0, 2] = PAD = 5
SIZES = {"vocab_size": 101, "hidden_size": 24, "num_hidden_layers": 3, "head_dim": 8}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 3, "linear_conv_kernel_dim": 3}
SIZES |= {"linear_num_key_heads": 1, "linear_num_value_heads": 3}
SIZES |= {"linear_key_head_dim": 5, "linear_value_head_dim": 4}
SWITCHES = {"hidden_act": "gelu", "rms_norm_eps": 0.1, "attention_bias": True}
SWITCHES |= {"tie_word_embeddings": True, "pad_token_id": PAD}
YARN = {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 16}
REFUSED = {"is_causal": False, "attn_output_gate": False, "output_gate_type": "sigmoid"}
REFUSED |= {"layer_types": ["sliding_attention"] * 3}
PUBLISHED = {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []}
PUBLISHED |= {"mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}
PUBLISHED |= {"number_of_conv_states": 1}  # which only transformers' cache reads
AUDITS = [
    Audit(
        architecture=DENSE,
        batch=TEXT,
        honoured=SIZES
        | SWITCHES
        | {"intermediate_size": 20, "full_attention_interval": 2, "max_position_embeddings": 64}
        | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5, "rope_theta": 50.0}},
        inert=PUBLISHED,
        dropout=("attention_dropout",),
        refused=REFUSED,
        elsewhere={"original_max_position_embeddings": "Qwen3's audit, of the same code"}
        | dict.fromkeys(("rope_theta", "partial_rotary_factor"), "the next audit"),
        gradients=True,
    ),
    Audit(
        architecture=SPARSE,
        batch=TEXT,
        honoured=SIZES
        | SWITCHES
        | {"layer_types": ["full_attention", *KINDS], "partial_rotary_factor": 0.75}
        | {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 8}
        | {"shared_expert_intermediate_size": 7, "rope_theta": 50.0}
        | {"output_router_logits": True, "router_aux_loss_coef": 0.5},
        inert=PUBLISHED | {"max_position_embeddings": 32},
        dropout=("attention_dropout",),
        refused=REFUSED
        | {"norm_topk_prob": False, "mlp_only_layers": [0], "decoder_sparse_step": 2},
        elsewhere=dict.fromkeys(("rope_parameters", "full_attention_interval"), "the dense audit"),
        gradients=True,
    ),
]


@pytest.mark.wide
@pytest.mark.parametrize("audit", AUDITS, ids=str)
def test_fields_are_honoured_or_refused(audit, tmp_path):
    audit.check(tmp_path)
    assert unlisted([audit]) == set()


def test_a_switch_of_other_runtimes_is_refused():
    with pytest.raises(ValueError, match="attn_output_gate=False is not supported"):
        js.from_config(config_for(DENSE, attn_output_gate=False), rngs=nnx.Rngs(0))
