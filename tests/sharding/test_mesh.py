"""Meshes, rules, and placing arrays."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from transformers import BatchEncoding

import jaxshard as js
from jaxshard.planning.hardware import absent_devices
from tests.support import (
    PIPELINED,
    SHARDED,
    assert_close,
    config_for,
    loss_and_grads,
    mesh_of,
    on_one_device,
    run_python,
    shard_shapes,
    text_batch,
    tiny,
    wide,
)


def test_tensor_gets_the_closest_devices():
    mesh = js.make_mesh(data=-1, tensor=2)
    assert dict(mesh.shape) == {"data": 4, "fsdp": 1, "pipeline": 1, "context": 1, "tensor": 2}
    assert [device.id for device in mesh.devices[1].flat] == [2, 3]
    assert [device.id for device in js.make_mesh(fsdp=3).devices.flat] == [0, 1, 2]


@pytest.mark.h100
def test_on_several_hosts_only_stages_are_apart():
    mesh = js.make_mesh(fsdp=4, pipeline=2, tensor=2, devices=absent_devices("h100", 16))
    assert tuple(mesh.shape.values()) == (1, 4, 2, 1, 2)
    hosts = [{device.process_index for device in mesh.devices[0, :, k].flat} for k in range(2)]
    assert hosts == [{0}, {1}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data=4,tensor=4", "needs 16 devices, but there are 8.*JAX_NUM_CPU_DEVICES=16"),
        ("data=-1,tensor=3", "3 does not divide 8"),
        ("data=-1,tensor=-1", "Only one"),
        ("data=0", "positive"),
        ("model=2", "data=2,tensor=2"),
        ("data=2,data=2", "at most once"),
    ],
)
def test_a_mesh_that_does_not_fit(text, message):
    with pytest.raises(ValueError, match=message):
        js.parse_mesh(text)


def test_shard_batch():
    mesh = mesh_of(SHARDED)
    batch = js.shard_batch(BatchEncoding(text_batch() | {"extra": {"weight": [0.5] * 8}}), mesh)
    assert type(batch) is dict
    assert shard_shapes(batch["input_ids"]) == {(2, 11)}
    assert shard_shapes(batch["extra"]["weight"]) == {(2,)}
    assert shard_shapes(js.shard_batch(text_batch(rows=3), mesh)["labels"]) == {(3, 11)}
    with pytest.raises(ValueError, match="input_ids holds 4294967301"):
        js.shard_batch({"input_ids": np.array([[2**32 + 5]])}, mesh)
    with pytest.raises(ValueError, match="prompt holds text"):
        js.shard_batch({"prompt": ["a", "b"]}, mesh)


@pytest.mark.each_jax
def test_what_each_device_holds():
    model = tiny("Qwen2ForCausalLM", "fsdp=2,pipeline=2,tensor=2", vocab_multiple=3)
    optimizer = js.place(nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), model.mesh)
    for tree in (model, optimizer.opt_state[0].mu):
        layer = tree.model.stack.layers[1]
        assert shard_shapes(tree.model.token_embedding.embedding[...]) == {(108 // 4, 16)}
        assert shard_shapes(tree.lm_head.embedding[...]) == {(108 // 4, 16)}
        assert shard_shapes(layer.attention.query.kernel[...]) == {(8, 16)}
        assert shard_shapes(layer.attention.key.bias[...]) == {(4,)}
        assert shard_shapes(layer.mlp.down.kernel[...]) == {(12, 16)}
        assert shard_shapes(layer.mlp_norm.scale[...]) == {(16,)}
    assert optimizer.step[...].sharding.mesh == model.mesh


def test_a_width_that_does_not_divide_is_still_stored_in_parts():
    model = tiny("Qwen2Model", "tensor=4", {"intermediate_size": 37})
    assert shard_shapes(model.stack[0].mlp.up.kernel[...]) == {(8, 37)}


@pytest.mark.parametrize(
    ("mesh", "options"),
    [(PIPELINED, {}), wide("fsdp=2,pipeline=2,tensor=2", {"pipeline_chunks": 2})],
)
def test_initial_weights_do_not_depend_on_the_mesh(mesh, options):
    found = js.state_dict(tiny(mesh=mesh, **options))
    assert_close(found, js.state_dict(tiny()), 1e-7)  # the compiler may round differently
    first, second = (found[f"transformer.h.{i}.mlp.c_fc.weight"].ravel() for i in (0, 1))
    assert (first.mean(), first.std()) == pytest.approx((0, 0.2), abs=0.01)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05


def build_on(mesh, **options):
    config = config_for("GPT2LMHeadModel", initializer_range=0.2)
    return js.from_config(config, mesh=mesh, rngs=nnx.Rngs(0), **options)


@pytest.mark.each_jax
@pytest.mark.parametrize(
    ("names", "rules"),
    [
        wide(("data", "tensor"), None),
        (("x", "y"), {"data": "x", "tensor": "y"}),
        wide(("x", "y"), {"batch": "x", "heads": "y", "mlp": "y", "vocab": "y"}),
    ],
)
def test_a_mesh_from_jax(names, rules):
    mesh = jax.make_mesh((2, 2), names)
    assert mesh.explicit_axes
    model = build_on(mesh, rules=rules)
    assert shard_shapes(model.model.stack[0].mlp.up.kernel[...]) == {(32, 64)}
    optimizer = js.place(nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), mesh)
    assert optimizer.step[...].sharding.mesh == model.mesh
    loss, grads = js.value_and_grad(model, js.shard_batch(text_batch(), mesh, rules=rules))
    assert_close((float(loss), js.state_dict(grads)), on_one_device())


@pytest.mark.each_jax
def test_arrays_and_contexts_of_an_explicit_mesh():
    mesh = jax.make_mesh((2, 2), ("data", "tensor"))
    model, batch = build_on(mesh), text_batch()
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="jax.set_mesh.*AxisType.Auto"):
        loss_and_grads(model, batch)
    typed = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))
    with pytest.raises(ValueError, match="Explicit.*shard_batch"):
        model(**typed)
    assert_close(loss_and_grads(model, typed), on_one_device())


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (None, "rules={'tensor': 'x'}"),
        ({"data": "x"}, "Nothing is split over the mesh axis 'y'"),
        ({"data": "z"}, "the mesh's axes are"),
        ({"width": "x"}, "key 'width'"),
        ({"batch": ("x", "y"), "mlp": "y"}, "both 'batch' and 'mlp' over 'y'"),
    ],
)
def test_rules_that_cannot_work(rules, message):
    with pytest.raises(ValueError, match=message):
        build_on(jax.make_mesh((2, 2), ("x", "y")), rules=rules)


@pytest.mark.each_jax
def test_importing_touches_no_device_and_no_setting():
    run_python(
        "-c",
        "import os, sys, jaxshard\n"
        "assert 'jax' not in sys.modules\n"
        "import jax, flax.nnx, optax\n"
        "before = dict(jax.config.values), dict(os.environ)\n"
        "from jaxshard import *\n"
        "assert before == (dict(jax.config.values), dict(os.environ))\n"
        "assert 'torch' not in sys.modules\n"
        "jax.config.update('jax_num_cpu_devices', 3)  # raises once a device has been touched\n"
        "assert make_mesh(data=-1).size == 3",
    )
