"""Long rows on a small card: chunked MLPs, and activations and optimizers in the host's memory."""

import jax
import optax
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.layers import mlp
from jaxshard.planning import measure
from jaxshard.planning.workload import Choice, Workload
from jaxshard.training.offload import offload
from tests.support import (
    CONTEXT,
    PIPELINED,
    SHARDED,
    assert_close,
    config_for,
    loss_and_grads,
    mesh_of,
    on_one_device,
    shard_shapes,
    text_batch,
    tiny,
    wide,
)
from tests.support.adapters import with_lora

QWEN = "Qwen2ForCausalLM"
pytestmark = pytest.mark.each_jax


@pytest.mark.parametrize(
    ("mesh", "options"),
    [(None, {}), wide(SHARDED, {}), wide(None, {"scan_layers": True})],
)
def test_offloading_changes_no_gradient(mesh, options):
    model = tiny(QWEN, mesh, remat="offload", **options)
    assert_close(loss_and_grads(model, text_batch()), on_one_device(QWEN))


def test_what_a_layer_keeps_is_on_the_host():
    def kept(remat):
        stack, hidden = tiny(QWEN, remat=remat).get_stack(), jax.numpy.ones((3, 5, 32))
        traced = jax.make_jaxpr(lambda hidden: jax.vjp(stack, hidden)[1])(hidden)
        return [array.memory_space for array in traced.out_avals if array.size == hidden.size]

    assert kept("offload") == [jax.memory.Space.Host] * len(kept(True)) != []


def test_a_pipeline_refuses_to_offload():
    with pytest.raises(ValueError, match="does not work on a pipeline.*remat=True"):
        tiny(QWEN, PIPELINED, remat="offload")


@pytest.mark.parametrize(
    ("mesh", "adapted"), [(None, True), wide(CONTEXT, True), wide(PIPELINED, False)]
)
def test_an_mlp_in_chunks_gives_the_same(mesh, adapted, monkeypatch):
    def step(mesh, **options):
        model = tiny(QWEN, mesh, **options)
        if adapted:
            with_lora(model, dropout=0.3, targets=["up_proj", "down_proj"]).train()
        return loss_and_grads(model, text_batch())

    expected, counts, in_chunks = step(None), [], mlp.MLP._in_chunks
    monkeypatch.setattr(mlp, "_CHUNK", 100)
    monkeypatch.setattr(mlp.MLP, "_in_chunks", lambda *a: counts.append(a[-1]) or in_chunks(*a))
    with jax.default_matmul_precision("float32"):  # so that it is traced again
        assert_close(step(mesh, remat=True), expected)
    assert counts and min(counts) > 2


@pytest.mark.parametrize(
    ("mesh", "kind"),
    [(SHARDED, optax.adamw), wide(None, optax.adamw), wide(SHARDED, optax.adafactor)],
)
def test_an_offloaded_optimizer_stays_on_the_host_and_resumes(mesh, kind, tmp_path):
    def fresh(transformation):
        model = js.layers.MLP(8, 12, mesh=mesh_of(mesh), rngs=nnx.Rngs(0))
        return model, js.place(nnx.Optimizer(model, transformation, wrt=nnx.Param), model.layout)

    @js.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.state(jax.tree.map(jax.numpy.cos, model)))

    plain, offloaded, resumed = (
        fresh(kind(0.1)),
        fresh(offload(kind(0.1))),
        fresh(offload(kind(0.1))),
    )
    step(*plain)
    step(*offloaded)
    with js.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, *offloaded)
        checkpoints.restore(*resumed)
    for _ in range(2):
        pairs = zip(jax.tree.leaves(resumed[1]), jax.tree.leaves(plain[1]), strict=True)
        for found, expected in pairs:
            assert (found.sharding.memory_kind == "pinned_host") == (found.ndim > 1)
            assert found.ndim < 2 or shard_shapes(found) == shard_shapes(expected)
        assert_close(jax.tree.leaves(resumed), jax.tree.leaves(plain), 1e-6)
        step(*plain)
        step(*resumed)


@pytest.mark.wide
@pytest.mark.parametrize("into_host", [False, True])
def test_a_checkpoint_restores_with_or_without_offloading(into_host, tmp_path):
    def fresh(on_host):
        model, adam = js.layers.MLP(8, 12, mesh=mesh_of(SHARDED), rngs=nnx.Rngs(0)), optax.adam(0.1)
        optimizer = nnx.Optimizer(model, offload(adam) if on_host else adam, wrt=nnx.Param)
        return model, js.place(optimizer, model.layout)

    saved, restored = fresh(not into_host), fresh(into_host)
    js.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))(*saved)
    with js.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, *saved)
        checkpoints.restore(*restored)
    assert_close(jax.tree.leaves(restored), jax.tree.leaves(saved), 0)
    kinds = {array.sharding.memory_kind for array in jax.tree.leaves(restored[1]) if array.ndim > 1}
    assert (kinds == {"pinned_host"}) == into_host


@pytest.mark.h100
@pytest.mark.wide
@pytest.mark.slow
def test_on_a_gpu_more_layers_take_no_more_memory():
    def figures(depth):
        sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": depth}
        config = config_for(QWEN, **sizes, max_position_embeddings=2**16).to_dict()
        work = Workload(config, QWEN, "rtx4090", 1, 1, 2**16, lora=16, offload_optimizer=True)
        return measure.compiled(work, Choice(remat="offload"))

    few, many, hidden = figures(3), figures(6), 2 * 512 * 2**16
    assert many["activation_bytes"] - few["activation_bytes"] < hidden
    assert many["host_bytes"] - few["host_bytes"] > 3 * 2 * hidden
    assert many["optimizer_bytes"] < 100
