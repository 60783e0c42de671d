"""What the compiler makes of the library for H100s. Nothing here runs."""

import collections
import re

import jax
import pytest
import transformers
from flax import nnx

import jaxshard as js
from jaxshard.planning.collectives import collectives
from jaxshard.planning.program import Program
from jaxshard.training.one_f_one_b.branches import OLDEST_JAX
from tests.support import config_for, h100, wide
from tests.support.blip2 import full_size

pytestmark = [pytest.mark.h100, pytest.mark.each_jax]

WIDE = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}
SHALLOW, QWEN2 = (
    config_for(
        "Qwen2ForCausalLM", **WIDE, intermediate_size=1536, vocab_size=4096, num_hidden_layers=depth
    )
    for depth in (2, 8)
)
GPT2 = config_for("GPT2LMHeadModel", n_embd=512, n_head=8, vocab_size=50257, n_positions=1024)


def report(**sizes):
    """The figures in the docs; pytest shows them with -rP."""
    print(", ".join(f"{name} {size / 1e6:.0f} MB" for name, size in sizes.items()))


@pytest.mark.parametrize(
    ("length", "head_dim", "dtype"),
    [
        (257, 256, "float16"),
        wide(5, 16, "float32"),
        wide(300, 256, "float32"),
    ],
)
def test_the_kernels_compile_with_every_feature(length, head_dim, dtype):
    mesh = h100.mesh(data=2, tensor=2)
    q, k = (
        h100.array(mesh, (2, length, n, head_dim), dtype, "data", None, "tensor") for n in (4, 2)
    )
    bias, ids = (
        h100.array(mesh, (2, 4, length, length), dtype, "data", "tensor"),
        h100.array(mesh, (2, length), "int32", "data"),
    )

    def loss(q, k, v, bias, ids):
        masks = {"causal": True, "window": 99, "key_mask": ids > 0, "segment_ids": ids}
        noise = {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)}
        return js.flash_attention(q, k, v, bias=bias, mesh=mesh, **masks, **noise).astype("f").sum()

    program = h100.compiled(jax.grad(loss, (0, 1, 2, 3)), q, k, k, bias, ids)
    for kernel in ("forward", "query_gradient", "key_gradient", "bias_gradient"):
        assert f"flash_{kernel}" in program.as_text()
    assert h100.collectives(program) == []


@pytest.mark.parametrize("config", [wide(GPT2), SHALLOW], ids=["gpt2", "qwen2"])
def test_a_block_has_two_all_reduces_and_gathers_no_weight(config):
    model = h100.model(config, h100.mesh(tensor=4))
    hidden = h100.array(model.mesh, (2, 256, 512), "bfloat16")
    found = h100.collectives(h100.compiled(lambda stack, x: stack(x), model.model.stack, hidden))
    assert [(c.kind, c.size) for c in found] == [("all-reduce", hidden.size)] * 2 * 2


@pytest.mark.slow
def test_the_loss_neither_gathers_nor_holds_logits():
    rows, length = 8, 1024
    model = h100.model(GPT2, h100.mesh(tensor=4), remat=True)
    program = h100.gradient_step(model, rows, length)
    found = h100.collectives(program)
    assert {c.kind for c in found} == {"all-reduce"}
    assert max(c.size for c in found) == rows * length * 512
    assert h100.temporary_bytes(program) < rows * length * 50257 / 4 * 4  # one shard's logits


@pytest.mark.wide
@pytest.mark.slow
def test_rematerialisation_saves_memory():
    def memory(remat):
        return h100.temporary_bytes(
            h100.gradient_step(h100.model(QWEN2, h100.mesh(), remat=remat), 4, 1024)
        )

    none, attention, mlp, block = map(memory, (False, "attention", "mlp", True))
    report(none=none, attention=attention, mlp=mlp, block=block)
    assert block < min(attention, mlp) and max(attention, mlp) < 0.9 * none


@pytest.mark.slow
@pytest.mark.wide
def test_fsdp_keeps_no_gathered_weights():
    def step(depth, **options):
        sizes = {"intermediate_size": 4096, "num_hidden_layers": depth, "vocab_size": 1024}
        config = config_for("Qwen2ForCausalLM", **WIDE, **sizes)
        model = h100.model(config, h100.mesh(fsdp=8), **options)
        return h100.gradient_step(model, 8, 16), js.summary(model).parameters

    scanned, parameters = step(16, scan_layers=True)
    assert h100.temporary_bytes(scanned) < 0.5 * 2 * parameters
    # Unrolled, the scheduler gathers as far ahead as memory allows, but does so again going back.
    gathers = [
        c for c in h100.collectives(step(2)[0]) if c.kind == "all-gather" and 4096 in c.shape
    ]
    assert [c.dtype for c in gathers] == ["bf16"] * 2 * 3 * 2


@pytest.mark.wide
@pytest.mark.slow
def test_sequence_parallelism_scatters_and_saves_memory():
    deep = {"num_hidden_layers": 16, "layer_types": None, "scan_layers": True}
    models = (
        h100.model(QWEN2, h100.mesh(tensor=4), sequence_parallel=on, **deep) for on in (False, True)
    )
    plain, split = (h100.gradient_step(model, 2, 4096) for model in models)
    in_layers = [c for c in h100.collectives(split) if c.dtype == "bf16" and c.size >= 1024 * 512]
    assert {c.kind for c in in_layers} == {"reduce-scatter", "all-gather"}
    report(plain=h100.temporary_bytes(plain), split=h100.temporary_bytes(split))
    assert h100.temporary_bytes(split) < 0.8 * h100.temporary_bytes(plain)


@pytest.mark.wide
@pytest.mark.slow
def test_context_parallelism_divides_activation_memory():
    whole, split = (
        h100.temporary_bytes(h100.gradient_step(h100.model(QWEN2, h100.mesh(context=n)), 1, 32768))
        for n in (1, 4)
    )
    report(whole=whole, split=split)
    assert split <= 0.35 * whole


@pytest.mark.wide
@pytest.mark.slow
def test_1f1b_memory_does_not_grow_with_microbatches():
    model = h100.model(QWEN2, h100.mesh(pipeline=4, tensor=2))
    few, many = (
        h100.gradient_step(model, 2 * count, 1024, microbatches=count) for count in (8, 32)
    )
    assert "flash_key_gradient" in many.as_text()
    report(few=h100.temporary_bytes(few), many=h100.temporary_bytes(many))
    assert h100.temporary_bytes(many) <= 1.1 * h100.temporary_bytes(few)
    assert not [c for c in h100.collectives(many) if c.kind == "all-gather"]


@pytest.mark.wide
@pytest.mark.slow
def test_interleaved_ring_attention_compiles():
    on = h100.mesh(pipeline=2, context=2, tensor=2)
    model = h100.model(QWEN2, on, pipeline_chunks=2, num_hidden_layers=4, layer_types=None)
    program = h100.gradient_step(model, 4, 1024, microbatches=4, schedule="interleaved")
    assert "flash_key_gradient" in program.as_text()
    gathers = [c for c in h100.collectives(program) if c.kind == "all-gather" and c.dtype != "s32"]
    assert {len([size for size in c.shape if size > 1]) for c in gathers} == {2}  # weights alone


@pytest.mark.wide
@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < OLDEST_JAX, reason="it picks a chunk by index")
def test_interleaving_copies_no_weight_and_counts_one_chunk_a_tick():
    on = h100.mesh(data=2, pipeline=2)
    model = h100.model(QWEN2, on, pipeline_chunks=2, num_hidden_layers=4, layer_types=None)
    program = Program(h100.gradient_step(model, 8, 24, microbatches=4).as_text())
    made = collections.Counter()
    for instruction, _, times, in_loop in program.executed:
        is_kernel = instruction.opcode in ("fusion", "copy", "custom-call")
        if in_loop and is_kernel and set(instruction.results[0].dims[-2:]) == {512, 1536}:
            made[instruction.results[0].dtype] += times
    ticks = js.Schedule("interleaved", 2, 4, 2).span
    assert made.keys() == {"f32"}  # the gradients of the MLP's three matrices, and their sums
    assert 3 * ticks <= made["f32"] <= 6 * ticks


@pytest.mark.parametrize(("pipeline", "microbatches"), [wide(1, 1), (1, 4), wide(2, 4)])
@pytest.mark.slow
def test_replicas_reduce_gradients_once_in_float32(pipeline, microbatches):
    model = h100.model(SHALLOW, h100.mesh(data=2, pipeline=pipeline))
    program = h100.gradient_step(model, 8, 24, microbatches=microbatches)
    reductions = [c for c in h100.collectives(program) if c.kind == "all-reduce" and c.size >= 256]
    # A pipeline also sums activations and softmax statistics, which are small beside any matrix.
    in_loop = [c for c in reductions if c.in_loop]
    assert all(c.size <= 24 * 512 for c in in_loop) and (pipeline > 1 or not in_loop)
    once = [c for c in reductions if not c.in_loop and c.shape[-2:] != (24, 512)]
    assert {c.dtype for c in once} == {"f32"}
    held = sum(row.bytes_per_device for row in js.summary(model).rows) // 4
    # Each microbatch's loss may ride along, and the count.
    assert 0 <= sum(c.size for c in once) - held <= microbatches + 1


@pytest.mark.wide
@pytest.mark.slow
def test_sam_huge_never_builds_its_attention_matrix():
    sizes = {"hidden_size": 1280, "num_hidden_layers": 4, "num_attention_heads": 16}
    config = transformers.SamVisionConfig(**sizes, global_attn_indexes=[1, 3])

    def memory(attention):
        model = h100.model(config, h100.mesh(), attention=attention, param_dtype="bfloat16")
        pixels = h100.array(model.mesh, (1, 3, 1024, 1024), "float32")
        return h100.temporary_bytes(h100.compiled(lambda m, x: m(x)[0], model, pixels))

    flash, reference = memory("auto"), memory("reference")
    report(flash=flash, reference=reference)
    assert flash <= reference / 4


@pytest.mark.wide
@pytest.mark.slow
def test_sam_2_never_builds_its_attention_matrix_on_a_card_with_100_kb():
    """One block of each kind: in windows, pooling, and over 4,096 tokens."""
    hiera = transformers.Sam2HieraDetConfig(blocks_per_stage=[1, 2], global_attention_blocks=[2])
    for name in ("embed_dim_per_stage", "num_attention_heads_per_stage", "window_size_per_stage"):
        del getattr(hiera, name)[2:]
    config = transformers.Sam2VisionConfig(backbone_config=hiera, backbone_channel_list=[192, 96])
    model = h100.model(config, h100.mesh("sm_89"), dtype="float32")
    pixels = h100.array(model.mesh, (1, 3, 512, 512), "float32")
    text = h100.compiled(lambda m, x: m(x).fpn_hidden_states, model, pixels).as_text()
    assert "flash_forward" in text
    assert "4096,4096]" not in text


def test_the_factored_bias_has_a_gradient_kernel():
    mesh = h100.mesh()
    q, factor = (h100.array(mesh, s, "bfloat16") for s in ((1, 4096, 16, 80), (1, 16, 4096, 64)))

    def loss(q, bias):
        return js.flash_attention(q, q, q, bias=bias, mesh=mesh).astype("f").sum()

    program = h100.compiled(jax.grad(loss, (0, 1)), q, js.FactoredBias(factor, factor))
    assert "flash_query_gradient" in program.as_text()
    assert h100.temporary_bytes(program) < 16 * 4096 * 4096  # half of the bias in bfloat16


@pytest.mark.wide
@pytest.mark.slow
def test_a_train_step_of_a_whole_blip2_fits_eight():
    """Two layers of each stack are compiled. The deepest has 39, which take under 20 times that."""
    whole, model = (
        h100.model(full_size("opt-2.7b", layers), h100.mesh(fsdp=8), remat=True, scan_layers=True)
        for layers in (None, 2)
    )
    model.train()
    rows = model.layout.axes("batch")
    ids = h100.array(model.mesh, (64, 64), "int32", rows)
    batch = {"pixel_values": h100.array(model.mesh, (64, 3, 224, 224), "float32", rows)}

    def step(model, batch):
        return js.value_and_grad(nnx.clone(model), batch | {"image_placeholders": True})

    program = h100.compiled(step, model, batch | {"input_ids": ids, "labels": ids})
    weights, temporary = js.summary(whole).bytes_per_device, 20 * h100.temporary_bytes(program)
    report(weights=weights, temporary=temporary)
    assert "flash_key_gradient" in program.as_text()
    assert weights < 1.02 * 4 * js.summary(whole).parameters / 8
    assert 4 * weights + temporary < 80e9  # with gradients and Adam's moments


@pytest.mark.wide
@pytest.mark.slow
def test_experts_stay_on_their_devices_and_run_once_on_a_pipeline():
    sizes = {"moe_intermediate_size": 384, "num_experts": 8, "vocab_size": 512}
    config = config_for("Qwen3MoeForCausalLM", **WIDE, **sizes)
    model = h100.model(config, h100.mesh(pipeline=2, expert=4))
    program = Program(h100.gradient_step(model, 8, 256, microbatches=2).as_text())
    gathered = [each for each in collectives(program) if each.kind == "all-gather"]
    assert gathered and not any(each.shape[-2:] == (512, 768) for each in gathered)
    calls = collections.Counter()
    for each in program.executed:
        if kernel := re.search("grouped_(product|gradient)/pallas", each.instruction.attributes):
            calls[kernel[1]] += each.times * (each.instruction.opcode == "custom-call")
    assert calls == {"product": 3 * 4, "gradient": 3 * 2}  # in each of three ticks
