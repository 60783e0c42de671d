"""The kernels behind an MLP's adapters and behind 4-bit weights: interpreted, and compiled."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.kernels.lora_activation import backends as lora_backends
from jaxshard.kernels.lora_activation.backends import LORA_ACTIVATION
from jaxshard.kernels.lora_activation.spec import ActivationSpec
from jaxshard.kernels.quantized_dot.backends import QUANTIZED_DOT
from jaxshard.kernels.quantized_dot.spec import QuantizedDotSpec
from jaxshard.layers import mlp
from jaxshard.layers.mlp import ACTIVATIONS
from jaxshard.layers.quantized import ENCODINGS, quantized
from jaxshard.planning.hardware import GPUS, absent_devices, lowered_for
from jaxshard.planning.step import TrainStep, compile_quickly
from jaxshard.planning.workload import Choice, Workload
from tests.support import (
    SHARDED,
    assert_close,
    config_for,
    h100,
    loss_and_grads,
    mesh_of,
    shard_shapes,
    text_batch,
    tiny,
    wide,
)
from tests.support.adapters import with_lora

pytestmark = [pytest.mark.each_jax, pytest.mark.filterwarnings("error::UserWarning")]

QWEN = "Qwen2ForCausalLM"


@pytest.fixture
def use_kernels(monkeypatch, errors, new_process):
    """Call it to have the CPU interpret a kernel. It returns the specs of the later calls."""

    def use(kernel):
        calls, choose = [], kernel.choose
        on_cpu = [dataclasses.replace(backend, platform="cpu") for backend in kernel.backends]
        monkeypatch.setattr(kernel, "backends", on_cpu)
        monkeypatch.setattr(
            kernel, "choose", lambda on, spec: calls.append(spec) or choose(on, spec)
        )
        monkeypatch.setattr(lora_backends, "_FEWEST_TOKENS", 1)
        return calls

    with jax.default_matmul_precision("highest"):
        yield use


@pytest.mark.parametrize(
    ("kernel", "spec"),
    [
        (LORA_ACTIVATION, ActivationSpec("float16", jax.nn.silu, True, 16, 0.1)),
        wide(LORA_ACTIVATION, ActivationSpec("float16", ACTIVATIONS["gelu_new"], False, 16, 0, 64)),
        wide(
            LORA_ACTIVATION, ActivationSpec("float16", jax.nn.silu, True, 16, 0, whole_tiles=True)
        ),
        (QUANTIZED_DOT, QuantizedDotSpec("float16", "float16", tuple(range(-7, 9)), 64)),
    ],
)
def test_self_tests(kernel, spec):
    assert 0 < kernel["triton"].error(jax.devices()[0], spec) < 2**-10


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (SHARDED, {}),
        wide("context=2,pipeline=2", {}),
        wide(None, {"quantize": "nf4", "remat": True}),
    ],
)
def test_adapters_train_alike_through_the_kernel(mesh, options, use_kernels):
    def step():
        sizes = {"intermediate_size": 256, "num_hidden_layers": 1 + ("pipeline" in str(mesh))}
        model = with_lora(tiny(QWEN, mesh, sizes, dtype="float16", **options), dropout=0.2)
        model.train()
        return loss_and_grads(model, text_batch())

    expected, calls = step(), use_kernels(LORA_ACTIVATION)
    with jax.default_matmul_precision("float32"):  # so that it is traced again
        assert_close(step(), expected, 0.02)
    assert {spec.dropout_rate for spec in calls} == {0.2}


@pytest.mark.wide
@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [
        (QWEN, {"intermediate_size": 256, "num_hidden_layers": 1}),
        ("GPT2LMHeadModel", {"n_inner": 256, "n_layer": 1}),  # with biases, and no gate
    ],
)
def test_so_do_unequal_ranks_in_a_chunked_mlp(architecture, sizes, use_kernels, monkeypatch):
    def step():
        model = tiny(architecture, None, sizes, dtype="float16", remat=True)
        with_lora(model, dropout=0.2, rank_pattern={"up_proj": 5, "c_fc": 5}).train()
        return loss_and_grads(model, text_batch(length=16))

    expected, calls = step(), use_kernels(LORA_ACTIVATION)
    monkeypatch.setattr(mlp, "_CHUNK", 32 * 256)
    monkeypatch.setattr(
        mlp,
        "choose",
        lambda on, shape, spec: calls.append(shape) or lora_backends.choose(on, shape, spec),
    )
    with jax.default_matmul_precision("float32"):
        assert_close(step(), expected, 0.02)
    assert calls[0] == (8, 4, 256) and calls[1].whole_tiles


@pytest.mark.wide
def test_dora_and_disabled_adapters_avoid_the_kernel(use_kernels):
    def trace(model):
        jax.eval_shape(lambda model: model(text_batch()["input_ids"]).logits, model)

    sizes, calls = {"intermediate_size": 256, "num_hidden_layers": 1}, use_kernels(LORA_ACTIVATION)
    plain, dora = (
        with_lora(tiny(QWEN, None, sizes, dtype="float16"), use_dora=b) for b in (False, True)
    )
    trace(dora)
    trace(js.without_lora(plain))
    assert not calls
    trace(plain)
    assert calls


@pytest.mark.parametrize("mesh", [SHARDED, wide(None)])
def test_few_rows_are_multiplied_straight_from_the_codes(mesh, use_kernels):
    options = {"mesh": mesh_of(mesh), "dtype": "float16", "rngs": nnx.Rngs(0)}
    column = js.layers.ColumnParallelLinear(192, 128, parts=2, **options)
    row = js.layers.RowParallelLinear(128, 64, **options)
    for layer in (column, row):
        layer.set_quantized(quantized(layer.kernel, ENCODINGS["nf4"], layer.layout))
    x = np.random.default_rng(0).normal(size=(4, 3, 192)).astype("f")

    def results():
        def both(column, row, x):
            y, pull_back = jax.vjp(lambda x: row(column(x)[:, :, 1]), x)
            return y, column(x), pull_back(y)

        return jax.jit(both)(column, row, x)

    expected, calls = results(), use_kernels(QUANTIZED_DOT)
    assert_close(found := results(), expected, 2e-3)
    assert shard_shapes(found[1]) == shard_shapes(expected[1])
    assert {spec.width for spec in calls} == {64, 128}


@pytest.mark.h100
@pytest.mark.wide
@pytest.mark.parametrize("gpu", ["h100", "rtx4090"])
def test_both_compile_into_a_model(gpu):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    config, device = config_for(QWEN, **sizes), absent_devices(GPUS[gpu], 1)[0]
    mesh = js.make_mesh(devices=[device])
    work = Workload(config.to_dict(), QWEN, gpu, 1, 5, 60, lora=8, quantize="nf4")
    step = TrainStep(work, Choice(), mesh)
    text = compile_quickly(lowered_for(device, step.traced())).as_text()
    assert "triton_lora_forward" in text and "triton_lora_backward" in text
    ids = h100.array(mesh, (3, 1), "int32")
    text = h100.compiled(lambda model, ids: model(ids).logits, step.model, ids).as_text()
    assert "triton_quantized_dot" in text and "bf16[256,512]" not in text
