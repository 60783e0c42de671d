"""Which steps a save may delete: not another run's, and not good ones for diverged ones."""

import os

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.checkpointing import state
from tests.support import SHARDED, mesh_of, wide
from tests.support.steps import Tables, holds, resumed_steps, saved_steps


@pytest.mark.parametrize("place", ["folder", wide("gs")], indirect=True)
def test_a_new_run_prunes_only_its_own_steps_even_once_it_is_resumed(place):
    saved_steps(place, 10, 20)
    with pytest.raises(ValueError, match="Cannot save step 20"):
        saved_steps(place, 20)
    assert js.Checkpoints(saved_steps(place, 30, 40, keep=1)).steps == [10, 20, 40]
    assert js.Checkpoints(resumed_steps(place, 50, keep=1)).steps == [10, 20, 50]
    assert js.Checkpoints(place).restore(model := Tables(), step=20) and holds(model, 20)


def test_reading_an_older_run_s_step_does_not_make_it_one_s_own(tmp_path):
    saved_steps(saved_steps(tmp_path, 1), 2)
    with js.Checkpoints(tmp_path, keep=1) as checkpoints:
        checkpoints.restore(Tables())
        checkpoints.restore(Tables(), step=1)  # as a reference model
        checkpoints.save(3, Tables(3))
        assert checkpoints.steps == [1, 3]


def trainee(seed, mesh=None, dtype="float32"):
    model = Tables(seed)
    model.mask = nnx.Variable(np.array([0, -np.inf], "f"))  # which is no sign of divergence
    optimizer = nnx.Optimizer(model, optax.adam(0.1, mu_dtype=dtype), wrt=nnx.Param)
    return model, optimizer if mesh is None else js.place(optimizer, mesh)


def spoil(variable, value=np.nan):
    values = np.array(variable[...])
    values[-1] = value
    variable.set_value(jax.device_put(values, variable[...].sharding))


@pytest.mark.parametrize(
    ("where", "value", "mesh"),
    [("weight", np.nan, None), wide("momentum", np.inf, None), ("momentum", np.nan, SHARDED)],
)
def test_diverged_steps_prune_no_good_one(where, value, mesh, tmp_path, monkeypatch):
    monkeypatch.setattr(state, "_SMALL", 64)  # so that only the last device has the value
    good, bad = (trainee(0, mesh_of(mesh), "bfloat16") for _ in range(2))
    spoil(bad[0].b if where == "weight" else bad[1].opt_state[0].mu["b"], value)
    with js.Checkpoints(tmp_path, keep=2) as checkpoints:
        for step in range(1, 7):
            checkpoints.save(step, *(good if step <= 3 else bad))
        assert checkpoints.steps == [2, 3, 5, 6]
        for step in (7, 8):
            checkpoints.save(step, *good)
        assert checkpoints.steps == [7, 8]


def test_a_run_resumes_from_before_it_diverged(tmp_path):
    spoil((bad := trainee(2))[0].b)
    with js.Checkpoints(tmp_path, keep=1) as checkpoints:
        checkpoints.save(1, *trainee(1))
        checkpoints.save(2, *bad)
    with pytest.raises(ValueError, match="Cannot save step 2"):  # it is not a new run's to move
        saved_steps(tmp_path, 2)
    with js.Checkpoints(tmp_path, keep=1) as checkpoints:
        model, optimizer = trainee(9)
        checkpoints.restore(model, step=2)
        assert np.isnan(model.b[-1])
        with pytest.warns(UserWarning, match="EARLIER STEP 1.*Step 2 has NaNs .* 'model.b'"):
            assert checkpoints.restore(model, optimizer)[0] == 1 and holds(model, 1)
        with pytest.warns(UserWarning, match="now lies in '2.diverged'"):
            checkpoints.save(2, model, optimizer)
    assert sorted(name for name in os.listdir(tmp_path) if name[0] != ".") == ["2", "2.diverged"]
