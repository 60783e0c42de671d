"""Frozen weights, which steps share."""

import errno
import itertools
import json
import shutil
import weakref

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.checkpointing import state, storage
from jaxshard.io.formats import manifests, stores
from tests.support import mesh_of, wide
from tests.support.steps import Adapted, Tables, holds

TABLE = np.asarray(Tables(0).b[...]).tobytes()


def files(place):
    store = stores.open_store(place)
    return {key.decode(): store[key] for key in store.list().result()}


def copies(place, seed=0, name="b"):
    """How often a table's values lie anywhere in the place."""
    values = np.asarray(getattr(Tables(seed), name)[:200]).tobytes()
    return sum(data.count(values) for data in files(place).values())


def bases(place):
    return {key.partition("/")[0] for key in files(place) if "base-" in key}


def run(place, *steps, seed=0, keep=2):
    """Step n holds `Adapted(seed, n)`."""
    with js.Checkpoints(place, keep=keep) as checkpoints:
        if checkpoints.steps:
            checkpoints.restore(Adapted())
        for step in steps:
            checkpoints.save(step, Adapted(seed, step))
    return place


def restores(place, step, seed=0):
    js.Checkpoints(place).restore(model := Adapted(9), step=step)
    return holds(model, seed) and model.adapter[0] == step


def harm_the_base(place):
    ((key, data),) = ((key, data) for key, data in files(place).items() if TABLE in data)
    stores.open_store(place)[key] = data.replace(TABLE, TABLE[::-1])


@pytest.mark.parametrize("place", [wide("folder"), "gs", wide("s3")], indirect=True)
def test_the_base_is_stored_once_and_goes_with_its_last_step(place):
    run(run(place, 1, 2), 3)
    assert copies(place) == 1 and restores(place, 3)
    run(place, 4, seed=1)  # as after merge_lora
    assert restores(place, 3) and restores(place, 4, seed=1)
    run(place, 5, seed=1)
    assert (copies(place), copies(place, seed=1), len(bases(place))) == (0, 1, 1)


@pytest.mark.each_jax
def test_one_changed_bit_is_saved_and_another_mesh_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "_SMALL", 64)
    model, other = Adapted(), Adapted(9)
    model.c[...] = model.c[...].at[-1].set(0.0)
    with js.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, model)
        model.c[...] = model.c[...].at[-1].set(-0.0)
        everywhere = jax.NamedSharding(mesh_of("fsdp=2"), jax.P())
        nnx.update(model, jax.device_put(nnx.state(model), everywhere))
        for step in (2, 3):
            checkpoints.save(step, model)
        for step in (1, 2, 3):
            checkpoints.restore(other, step=step)
            assert np.signbit(other.c[-1]) == (step > 1)
    assert [copies(tmp_path, name=name) for name in "abc"] == [1, 1, 2]


def test_what_has_no_optimizer_state_is_shared_and_a_whole_fine_tune_stands_alone(tmp_path):
    policy, reference = Tables(1), Tables(0)
    optimizer = nnx.Optimizer(policy, optax.adam(0.1), wrt=nnx.Param)
    with js.Checkpoints(tmp_path / "pair") as pair, js.Checkpoints(tmp_path / "one") as one:
        for step in (1, 2):
            pair.save(step, {"policy": policy, "reference": reference}, {"policy": optimizer})
            one.save(step, policy, optimizer if step == 1 else None)
    assert copies(tmp_path / "pair") == 1 and not bases(tmp_path / "one")


def test_a_step_that_is_kept_by_another_run_or_name_keeps_its_base(tmp_path):
    shutil.copytree(run(tmp_path, 1) / "1", tmp_path / "best")
    run(tmp_path, 2, seed=1, keep=1)
    with js.Checkpoints(tmp_path, keep=1) as new_run:
        new_run.save(3, Adapted(1, 3))
        new_run.save(4, Adapted(2, 4))
    (tmp_path / "best").rename(tmp_path / "1")
    assert restores(tmp_path, 1) and restores(tmp_path, 2, seed=1) and copies(tmp_path, 1) == 1


@pytest.mark.parametrize("place", ["folder", wide("gs")], indirect=True)
def test_the_next_save_stores_a_damaged_base_anew(place):
    with js.Checkpoints(place) as checkpoints:
        checkpoints.save(1, Adapted(0, 1))
        checkpoints.wait()
        harm_the_base(place)
        checkpoints.save(2, Adapted(0, 2))
    assert restores(place, 2)


@pytest.mark.parametrize("harm", ["a tensor", "all of it"])
def test_the_adapters_outlive_their_base(harm, tmp_path):
    (base,) = bases(run(tmp_path, 1, 2))
    harm_the_base(tmp_path) if harm == "a tensor" else shutil.rmtree(tmp_path / base)
    with js.Checkpoints(tmp_path) as checkpoints:
        for allowed in ((), True):
            with pytest.raises(ValueError, match=rf"{base}.*allow_changes=\['base'\]"):
                checkpoints.restore(model := Adapted(), allow_changes=allowed)
        assert checkpoints.restore(model, allow_changes="base")[0] == model.adapter[0] == 2
        checkpoints.save(3, Adapted(0, 3))
    assert restores(tmp_path, 3)


def test_a_manifest_cannot_name_a_base_outside_the_folder(tmp_path):
    (base,) = bases(run(tmp_path / "steps", 1))
    (tmp_path / "steps" / base).rename(tmp_path / base)
    path = tmp_path / "steps/1/about/jaxshard.json"
    content = json.loads(path.read_text().replace(base, f"../{base}"))
    del content["crc32"]
    path.write_bytes(manifests.encode(content))
    with pytest.raises(ValueError, match="jaxshard.json of step 1 .* is damaged"):
        restores(tmp_path / "steps", 1)


class Death(BaseException):
    pass


@pytest.mark.parametrize("place", ["folder", wide("gs")], indirect=True)
def test_death_at_any_point_leaves_whole_steps_and_no_base_for_long(place, monkeypatch):
    kind = type(storage.open_storage(place))
    for fatal in itertools.count():
        folder, calls = run(type(place)(f"{place}/{fatal}"), 1), itertools.count()

        def mortal(function, calls=calls, fatal=fatal):
            def call(*arguments):
                function(*arguments)
                if next(calls) == fatal:
                    raise Death

            return call

        with monkeypatch.context() as patch:
            for name in ("begin", "finish", "withdraw"):
                patch.setattr(kind, name, mortal(getattr(kind, name)))
            try:
                run(folder, 2, seed=1, keep=1)
                break
            except Death:
                pass
        steps = js.Checkpoints(folder).steps
        assert steps and all(restores(folder, step, seed=step - 1) for step in steps)
        assert len(bases(run(folder, 3, seed=1, keep=1))) == 1 and restores(folder, 3, seed=1)
    assert fatal == 6


def test_a_failed_save_leaves_no_base_and_no_host_copy(tmp_path, monkeypatch):
    finish, to_host, held = storage._Folder.finish, state.Entry.to_host, []

    def full_after_the_base(folder, step):
        if step == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        finish(folder, step)

    def watched(entry):
        held.append(weakref.ref((result := to_host(entry)).tensor))
        return result

    monkeypatch.setattr(storage._Folder, "finish", full_after_the_base)
    monkeypatch.setattr(state.Entry, "to_host", watched)
    with pytest.raises(OSError, match="Free some space") as kept:
        run(tmp_path, 1)
    assert kept.value and not bases(tmp_path)
    assert [tensor() for tensor in held] == [None] * 4
