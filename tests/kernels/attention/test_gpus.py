"""Tiles and grids that suit the GPU, compiled for GPUs that are not there."""

import re

import jax
import pytest
import transformers
from flax import nnx

import jaxshard as js
from jaxshard.kernels.attention.tiles import group_splits
from jaxshard.kernels.gpu_info import GpuInfo
from jaxshard.models.samples import sample_batch
from tests.support import h100, wide, wide_but
from tests.support.blip2 import full_size

pytestmark = [pytest.mark.h100, pytest.mark.each_jax]


def published(kind, architecture, **sizes):
    return getattr(transformers, kind)(architectures=[architecture], **sizes)


def sam(width, heads):
    sizes = {"hidden_size": width, "num_attention_heads": heads, "mlp_dim": 4 * width}
    depth = {"num_hidden_layers": 2, "global_attn_indexes": [1]}
    return published("SamConfig", "SamModel", vision_config=sizes | depth)


ONE_LAYER = {"num_hidden_layers": 1}
SO400M = ONE_LAYER | {"hidden_size": 1152, "num_attention_heads": 16, "intermediate_size": 4304}
QWEN = ONE_LAYER | {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}
FAMILIES = {
    "GPT-2": published("GPT2Config", "GPT2LMHeadModel", n_layer=1),
    "Qwen2.5-7B": published("Qwen2Config", "Qwen2ForCausalLM", **QWEN),
    "SAM ViT-H": sam(1280, 16),
    "SigLIP so400m": published(
        "SiglipConfig",
        "SiglipModel",
        text_config=SO400M,
        vision_config=SO400M | {"image_size": 384, "patch_size": 14},
    ),
    "BLIP-2 with Flan-T5": full_size("flan-t5-xl", layers=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", wide_but(["Qwen2.5-7B"], FAMILIES))
def test_each_family_trains_on_a_gpu_with_100_kb(family):
    """In float32, which needs the most shared memory, and with a layer of each kind."""
    model = h100.model(FAMILIES[family], h100.mesh("sm_89"), dtype="float32")
    model.train()
    batch = sample_batch(model, 2, 256)
    batch = {name: h100.array(model.mesh, a.shape, a.dtype) for name, a in batch.items()}
    flags = {"image_placeholders": True} if "BLIP" in family else {}
    program = h100.compiled(lambda m, b: js.value_and_grad(nnx.clone(m), b | flags), model, batch)
    assert "flash_key_gradient" in program.as_text()


def attention_gradient(gpu, q, k, dtype, bias=None, **options):
    mesh = h100.mesh(gpu)
    q, k = h100.array(mesh, q, dtype), h100.array(mesh, k, dtype)
    bias = jax.tree.map(lambda a: h100.array(mesh, a.shape, dtype), bias)

    def loss(q, k, bias):
        return js.flash_attention(q, k, k, bias=bias, mesh=mesh, **options).astype("f").sum()

    return h100.compiled(jax.grad(loss, (0, 1, 2)), q, k, bias)


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, "f")


@pytest.mark.parametrize(
    ("dtype", "size"), [wide("float32", 64), ("float32", 256), wide("float16", 128)]
)
def test_sam_s_bias_fits_in_100_kb(dtype, size):
    q, bias = (1, 4096, 2, size), js.FactoredBias(*[shaped(1, 2, 4096, 64)] * 2)
    assert "flash_key_gradient" in attention_gradient("sm_86", q, q, dtype, bias).as_text()


def test_a_bias_too_large_for_the_gpu_is_refused_by_name():
    q, bias = (1, 2**16, 1, 256), js.FactoredBias(*[shaped(1, 1, 2**16, 256)] * 2)
    with pytest.raises(ValueError, match="bytes of shared memory, and this GPU has 101,376"):
        attention_gradient("sm_86", q, q, "float32", bias, implementation="triton")


def test_the_gradient_of_a_bias_that_queries_share_takes_linear_memory():
    q, bias = (1, 2**14, 2, 64), shaped(1, 2, 1, 2**14)
    program = attention_gradient("sm_90", q, q, "bfloat16", bias)
    assert "flash_bias_gradient" in program.as_text()
    assert h100.temporary_bytes(program) < 2**28 / 2


def test_the_key_gradient_fills_the_gpu_at_qwen_s_smallest_shapes():
    q, k = (1, 2048, 14, 64), (1, 2048, 2, 64)
    text = attention_gradient("sm_90", q, k, "bfloat16", causal=True).as_text()
    (call,) = re.findall(r"custom-call\(.*flash_key_gradient.*", text)
    grid = {axis: int(size) for axis, size in re.findall(r"grid_([xy]) = (\d+)", call)}
    assert grid["x"] * grid["y"] >= 2 * 132
    assert group_splits(shaped(16, *q[1:]), (16, *k[1:]), GpuInfo(cores=132)) == 1
