"""A user's own Orbax `CheckpointManager`, and what Orbax costs those who use none."""

import concurrent.futures
import socket

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.checkpointing import state
from jaxshard.checkpointing.arrays import checkpoint_state, load_checkpoint_state
from tests.support import (
    DROPOUT,
    EXPERTS,
    PIPELINED,
    SHARDED,
    UNEVEN,
    assert_close,
    run_python,
    text_batch,
    tiny,
    wide,
)
from tests.support.steps import Tables, holds, saved_steps


def trainee(mesh, architecture="GPT2LMHeadModel", transform=None, layers=1, **options):
    config = {"num_hidden_layers": layers} | (DROPOUT if "GPT2" in architecture else {})
    model = tiny(architecture, mesh, config, **options)
    model.train()
    optimizer = nnx.Optimizer(model, transform or optax.adam(0.01, eps=1e-4), wrt=nnx.Param)
    return model, js.place(optimizer, model.mesh)


@js.jit
def step(model, optimizer):
    loss, grads = js.value_and_grad(model, text_batch(4))
    optimizer.update(model, grads)
    return loss


def through_orbax(folder, source, target, meanwhile=lambda: None):
    """The recipe of docs/checkpoints.md."""
    with ocp.CheckpointManager(folder) as manager:
        manager.save(1, args=ocp.args.StandardSave(checkpoint_state(*source)))
        result = meanwhile()
    with ocp.CheckpointManager(folder) as manager:
        wanted = ocp.args.StandardRestore(checkpoint_state(*target, abstract=True))
        load_checkpoint_state(manager.restore(1, args=wanted), *target)
    return result


def weights_and_moments(model, optimizer):
    """By `js.state_dict`, which shares no code with `checkpoint_state` but the `ParamSpec`."""
    adam = optimizer.opt_state[0]
    params = nnx.state(model, nnx.Param)
    like_params = (
        jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(moment))
        for moment in (adam.mu, adam.nu)
    )
    return [js.state_dict(tree) for tree in (params, *like_params)], int(adam.count[...])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "before", "after", "layers"),
    [
        ("GPT2LMHeadModel", None, SHARDED, 1),
        wide("GPT2LMHeadModel", PIPELINED, UNEVEN, 3),
        wide("GPT2LMHeadModel", SHARDED, PIPELINED, 2),
        wide("Qwen3MoeForCausalLM", EXPERTS, None, 2),
    ],
)
def test_training_goes_on_as_it_would_have_on_another_mesh(
    architecture, before, after, layers, tmp_path, monkeypatch
):
    monkeypatch.setattr(state, "_SMALL", 64)  # so that these tiny arrays are split too
    first = trainee(before, architecture, layers=layers)
    second = trainee(after, architecture, layers=layers, vocab_multiple=7)
    placed = jax.tree.leaves(js.shardings(second))
    step(*first)
    saved = weights_and_moments(*first)
    # These steps donate the state while Orbax is still writing it.
    losses = through_orbax(tmp_path, first, second, lambda: [step(*first) for _ in range(2)])
    assert_close(weights_and_moments(*second), saved, 0)
    assert jax.tree.leaves(js.shardings(second)) == placed
    assert_close([step(*second) for _ in range(2)], losses, 1e-5)
    through_orbax(tmp_path / "back", second, first)
    assert_close(weights_and_moments(*first), weights_and_moments(*second), 0)


def test_the_state_moves_exactly_between_meshes_that_lay_weights_out_differently(tmp_path):
    source, target = trainee(None), trainee(SHARDED, vocab_multiple=7)
    random = np.random.default_rng(0)
    for tree in (nnx.state(source[0], nnx.Param), source[1].opt_state[0][1:]):
        for variable in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Variable)):
            variable.set_value(jax.device_put(random.random(variable.shape, "f")))
    through_orbax(tmp_path, source, target)
    assert_close(weights_and_moments(*target), weights_and_moments(*source), 0)
    models = source[0], target[0]
    plain, sharded = (jax.tree.leaves(jax.device_get(nnx.state(m, nnx.Param))) for m in models)
    pairs = list(zip(plain, sharded, strict=True))
    assert any(a.shape != b.shape for a, b in pairs)  # padding
    assert any(a.shape == b.shape and (a != b).any() for a, b in pairs)  # the order of columns
    assert_close(checkpoint_state(*target), checkpoint_state(*source), 0)


def test_random_keys_and_several_models(tmp_path):
    def models(seed):
        return {"tables": Tables(seed), "noise": nnx.Dropout(0.5, rngs=nnx.Rngs(seed))}

    through_orbax(tmp_path, [source := models(1)], [target := models(2)])
    assert holds(target["tables"], 1) and not target["tables"].a[...].committed
    assert_close(target["noise"](np.ones(64)), source["noise"](np.ones(64)), 0)


def test_what_does_not_fit_is_refused_and_changes_nothing():
    arrays, model = checkpoint_state(Tables(1)), Tables(2)
    for wrong, message in (
        ({"model.a": arrays["model.a"]}, "lacks 'model.b'"),
        (arrays | {"model.d": arrays["model.a"]}, "nothing takes 'model.d'"),
        (arrays | {"model.c": np.zeros(1001, "f")}, r"'model.c' is float32\[1001\]"),
        (arrays | {"model.c": np.zeros(1000, "e")}, "'model.c' is float16"),
    ):
        with pytest.raises(ValueError, match=message):
            load_checkpoint_state(wrong, model)
    arrays["model.c"].delete()
    with pytest.raises(RuntimeError, match="deleted"):
        load_checkpoint_state(arrays, model)
    assert holds(model, 2)


def test_optimizer_state_that_depends_on_the_padding_fits_no_other(tmp_path):
    factored = optax.adafactor(min_dim_size_to_factor=8)
    source, other = (trainee(None, transform=factored, vocab_multiple=n) for n in (128, 7))
    with pytest.raises(ValueError, match="wte.weight@105x32"):
        through_orbax(tmp_path, source, other)
    with pytest.raises(ValueError, match="wte.weight@105x32.*same padding"):
        load_checkpoint_state(checkpoint_state(*source), *other)


WITHOUT_WAITING = """
import sys
import jaxshard as js
from tests.support.steps import Tables

checkpoints = js.Checkpoints(sys.argv[1])
checkpoints.restore(Tables())
assert "orbax.checkpoint" not in sys.modules
checkpoints.save(2, Tables(2))
"""


@pytest.mark.slow
def test_only_a_save_imports_orbax_and_it_may_be_a_program_s_last_line(tmp_path):
    printed = run_python("-c", WITHOUT_WAITING, saved_steps(tmp_path, 1))
    assert "absl" not in printed.stderr  # Orbax logs through it
    assert js.Checkpoints(tmp_path).restore(model := Tables())[0] == 2 and holds(model, 2)


IN_TWO_PROCESSES = """
import pathlib, sys, jax
rank, address, folder = int(sys.argv[1]), sys.argv[2], pathlib.Path(sys.argv[3])
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
from tests.checkpointing.test_orbax import *

state._SMALL = 64
source, target = trainee("data=2,tensor=2"), trainee("fsdp=4", vocab_multiple=8)
source[1].update(source[0], nnx.state(source[0], nnx.Param))
through_orbax(folder, source, target)
assert_close(weights_and_moments(*target), weights_and_moments(*source), 0)
"""


@pytest.mark.slow
@pytest.mark.wide
def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def run(rank):
        environment = {"JAX_NUM_CPU_DEVICES": "2", "JAX_COMPILATION_CACHE_DIR": None}
        return run_python("-c", IN_TWO_PROCESSES, rank, address, tmp_path, **environment)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))
