"""Optimizer state that was saved for stacked arrays, or for another padding."""

import functools
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.checkpointing.arrays import checkpoint_state
from tests.fixtures.stacked.write import step, trainee
from tests.support import ROOT, assert_close, mesh_of, tiny, wide


@pytest.fixture
def restored(tmp_path):
    def restore(name, mesh):
        shutil.unpack_archive(ROOT / "tests/fixtures/stacked/steps.tar.xz", tmp_path, filter="data")
        state = trainee(name, mesh_of(mesh))
        assert js.Checkpoints(tmp_path / name).restore(*state)[0] == 1
        return state

    return restore


def by_name(model, optimizer):
    arrays = checkpoint_state(model, optimizer).items()
    return {
        key.partition("@")[0]: np.asarray(a) for key, a in arrays if key.startswith("optimizer")
    }


@functools.cache
def after_one_step(name):
    """A first step's statistics follow from the gradients alone, however those are held."""
    step(*(state := trainee(name, None)))
    return by_name(*state)


@pytest.mark.parametrize("mesh", [None, wide("pipeline=3,tensor=2")])
def test_adafactor_s_is_split_by_layer(mesh, restored):
    found, expected = by_name(*restored("adafactor", mesh)), after_one_step("adafactor")
    matrices = [n for n in expected if ".c_" in n and n.endswith("weight") and expected[n].size > 1]
    assert len(matrices) == 3 * 2 * 2
    assert_close({n: found[n] for n in matrices}, {n: expected[n] for n in matrices})
    # These were factored across the layers, which keeps each layer's mean.
    vectors = [n for n in expected if ".v." in n and ".ln_1." in n]
    assert_close([found[n].mean() for n in vectors], [expected[n].mean() for n in vectors])


def test_muon_s_momenta_change_sides(restored):
    with pytest.warns(UserWarning, match="the right way round"):
        model, optimizer = restored("muon", None)
    found, expected = by_name(model, optimizer), after_one_step("muon")
    for ending in ("h.2.mlp.c_fc.weight", "h.1.ln_1.bias"):
        (name,) = (name for name in expected if ".mu." in name and name.endswith(ending))
        # Adam and Muon weigh a new gradient differently.
        assert_close(*(each[name] / np.linalg.norm(each[name]) for each in (found, expected)))
    before = js.state_dict(model)
    step(model, optimizer)
    moved = js.state_dict(model)["transformer.h.1.ln_1.bias"] - before["transformer.h.1.ln_1.bias"]
    assert 0 < abs(moved).max() < 0.05


def test_one_number_for_a_stack_serves_each_layer(restored):
    found, expected = by_name(*restored("novograd", None)), after_one_step("novograd")
    names = [name for name in found if ".nu." in name and name.endswith("c_fc.weight")]
    assert_close([found[name] for name in names], [sum(expected[name] for name in names)] * 3)


def test_adafactor_s_moves_between_paddings_and_other_state_is_refused(tmp_path):
    def state(transform, **options):
        model = tiny(config={"n_layer": 1}, **options)
        return model, js.place(nnx.Optimizer(model, transform, wrt=nnx.Param), model.mesh)

    def gram(params):
        return jax.tree.map(lambda array: array.sum(-1), params)

    factored = optax.adafactor(min_dim_size_to_factor=8)
    own = optax.GradientTransformation(gram, lambda updates, state, _: (updates, state))
    saved = state(factored)
    nnx.update(
        saved[1].opt_state[0].v_row, jax.tree.map(lambda a: a + 2, saved[1].opt_state[0].v_row)
    )
    nnx.update(
        saved[1].opt_state[0].v_col, jax.tree.map(lambda a: a + 2, saved[1].opt_state[0].v_col)
    )
    with js.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, *saved)
        checkpoints.save(2, *state(own))
    checkpoints.restore(*(other := state(factored, vocab_multiple=1)), step=1)
    by_token = other[1].opt_state[0].v_col.model.token_embedding.embedding[...]
    assert by_token.tolist() == [2] * 101
    with pytest.raises(ValueError, match="same pipeline and vocab_multiple"):
        checkpoints.restore(*state(own, vocab_multiple=1), step=2)
