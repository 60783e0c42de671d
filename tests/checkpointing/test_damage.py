"""Damaged steps, failed restores and failed saves."""

import errno
import gc
import itertools
import os
import shutil
import types
import warnings

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.checkpointing import state
from jaxshard.core.errors import DamagedError
from jaxshard.io.formats import orbax_arrays, stores
from tests.support import DROPOUT, ROOT, SHARDED, assert_close, tiny, wide
from tests.support.steps import Tables, flip_a_bit, holds, resumed_steps, saved_steps


def harms(data, random):
    for position in random.integers(len(data), size=25 if data else 0):
        flipped = bytearray(data)
        flipped[position] ^= 1 << random.integers(8)
        yield flipped
    yield from (data[: len(data) // 2], b"", bytes(len(data)), None)


def test_no_harm_to_any_file_gives_wrong_values(tmp_path):
    saved_steps(tmp_path, 1)
    random, refusals = np.random.default_rng(0), 0
    for path in sorted(path for path in (tmp_path / "1").rglob("*") if path.is_file()):
        data = path.read_bytes()
        for harmed in harms(data, random):
            path.unlink() if harmed is None else path.write_bytes(harmed)
            model = Tables(9)
            try:
                assert js.Checkpoints(tmp_path).restore(model) == (1, "extra 1") and holds(model, 1)
            except ValueError as error:
                assert isinstance(error, DamagedError) or "Upgrade" in str(error)
                assert holds(model, 9)
                refusals += 1
        path.write_bytes(data)
    assert refusals > 100


@pytest.mark.parametrize("place", ["folder", "gs", wide("s3")], indirect=True)
def test_the_run_goes_on_from_the_newest_whole_step(place):
    saved_steps(place, 1, 2, 3)
    flip_a_bit(place, 3)
    with js.Checkpoints(place) as checkpoints:
        with pytest.raises(ValueError, match=r"'model\.[abc]' in step 3 .* are \[1, 2\]"):
            checkpoints.restore(model := Tables(9), step=3)
        assert holds(model, 9) and checkpoints.steps == [1, 2, 3]
        with pytest.warns(UserWarning, match=r"STEP 2.* 'model\.[abc]' in step 3.*'3.damaged'"):
            assert checkpoints.restore(model) == (2, "extra 2") and holds(model, 2)
        assert checkpoints.steps == [1, 2]
        checkpoints.save(3, Tables(3))
        assert checkpoints.restore(model)[0] == 3 and holds(model, 3)
    assert stores.open_store(place)["3.damaged/about/jaxshard.json"]


@pytest.mark.parametrize("harm", ["a bit", "the manifest"])
def test_saving_over_a_damaged_step_sets_it_aside(harm, tmp_path):
    saved_steps(tmp_path, 1, 2)
    for name in ("2.damaged", "2.damaged-1"):
        flip_a_bit(tmp_path, 2) if harm == "a bit" else (
            tmp_path / "2/about/jaxshard.json"
        ).unlink()
        with pytest.warns(UserWarning, match=f"damaged.*now lies in '{name}'"):
            saved_steps(tmp_path, 2)
    assert js.Checkpoints(tmp_path).restore(Tables())[0] == 2
    with pytest.raises(ValueError, match="Cannot save step 2"):
        saved_steps(tmp_path, 2)


def test_with_no_whole_step_nothing_moves_and_the_run_does_not_start_anew(tmp_path):
    flip_a_bit(saved_steps(tmp_path, 1), 1)
    with pytest.raises(ValueError, match="No earlier step exists"):
        js.Checkpoints(tmp_path).restore(Tables())
    assert js.Checkpoints(tmp_path).latest_step == 1


def test_a_reader_moves_nothing_under_a_writer(place):
    with js.Checkpoints(saved_steps(place, 1)) as writer:
        writer.save(2, Tables(2))
        writer.wait()
        flip_a_bit(place, 2)
        with pytest.warns(UserWarning, match="stays where it is"):
            assert js.Checkpoints(place).restore(Tables())[0] == 1
        assert writer.steps == [1, 2]


def test_a_step_that_is_pruned_while_it_is_read_is_no_damage(tmp_path, monkeypatch):
    fill = state.TrainState.fill

    def overtaken(*arguments):
        monkeypatch.setattr(state.TrainState, "fill", fill)
        resumed_steps(tmp_path, 2, keep=1)
        fill(*arguments)

    saved_steps(tmp_path, 1)
    monkeypatch.setattr(state.TrainState, "fill", overtaken)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert js.Checkpoints(tmp_path).restore(Tables())[0] == 2


def test_a_reader_spares_a_step_that_was_saved_anew_meanwhile(tmp_path, monkeypatch):
    fill = state.TrainState.fill

    def overtaken(*arguments):
        fill(*arguments)
        monkeypatch.setattr(state.TrainState, "fill", fill)
        resumed_steps(tmp_path, 2, keep=1)

    flip_a_bit(saved_steps(tmp_path, 1, 2), 2)
    monkeypatch.setattr(state.TrainState, "fill", overtaken)
    with pytest.warns(UserWarning, match="damaged"):
        js.Checkpoints(tmp_path).restore(Tables())
    assert js.Checkpoints(tmp_path).steps == [2]


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_empty_folder_is_no_damaged_step(tmp_path):
    (saved_steps(tmp_path, 1) / "2").mkdir()
    assert js.Checkpoints(tmp_path).restore(Tables())[0] == 1
    assert js.Checkpoints(saved_steps(tmp_path, 2)).steps == [1, 2]


def test_a_file_that_cannot_be_opened_just_now_is_no_damage(tmp_path):
    manifest = saved_steps(tmp_path, 1, 2) / "2/state/manifest.ocdbt"
    manifest.unlink()
    manifest.symlink_to(manifest.name)  # even root cannot open this
    with pytest.raises(OSError, match="Cannot read .* step 2.*symbolic links"):
        js.Checkpoints(tmp_path).restore(Tables())
    assert js.Checkpoints(tmp_path).steps == [1, 2]


@pytest.mark.parametrize("place", ["gs"], indirect=True)
@pytest.mark.parametrize("status", [wide(400), wide(401), 403])
def test_a_server_s_refusal_is_no_damage(status, place, servers, monkeypatch):
    saved_steps(place, 1)
    monkeypatch.setattr(servers, "refusal", status)
    with pytest.raises(OSError, match="Cannot read 'model.a' in step 1"):
        js.Checkpoints(place).restore(Tables())


def test_a_version_1_step_that_lost_files_is_passed_over(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/checkpoints-v1/7", saved_steps(tmp_path, 1) / "7")
    shutil.rmtree(tmp_path / "7/state/d")
    with pytest.warns(UserWarning, match="'7.damaged'"):
        saved_steps(tmp_path, 2)


def bits(*trees):
    leaves = jax.tree.leaves([nnx.state(tree) for tree in trees])
    return [(np.array(a).tobytes(), a.dtype, a.sharding, a.committed) for a in leaves]


@pytest.mark.each_jax
@pytest.mark.parametrize("failure", [wide("damage"), wide("overflow"), "interrupt"])
def test_a_failed_restore_changes_nothing_and_holds_no_second_copy(failure, tmp_path, monkeypatch):
    def trainee(**options):
        model = tiny(config=DROPOUT, **options)
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def on_devices():
        return sum(array.nbytes for array in jax.live_arrays())

    source = trainee()
    nnx.update(source[0], jax.tree.map(lambda a: a + 1, nnx.state(source[0])))
    source[0].get_input_embeddings().embedding[...] *= 1e6 if failure == "overflow" else 1
    with js.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, *source)
    if failure == "damage":
        flip_a_bit(tmp_path, 1, 0.9)
    target = trainee(mesh=SHARDED, param_dtype="float16")
    before, held, replace = bits(*target), [], state.Entry.replace

    def watched(entry, array):
        held.append(on_devices())
        if failure == "interrupt" and len(held) == 30:
            raise KeyboardInterrupt
        replace(entry, array)

    monkeypatch.setattr(state.Entry, "replace", watched)
    # From an accelerator this copies. On a CPU it is a view, as the array is on the host already.
    monkeypatch.setattr(state, "np", types.SimpleNamespace(**vars(np) | {"asarray": np.array}))
    gc.collect()
    start = on_devices()
    with pytest.raises((ValueError, KeyboardInterrupt), match="damaged|65504|^$"):
        checkpoints.restore(*target, allow_changes="param_dtype")
    assert bits(*target) == before and len(held) > 8
    assert max(held) - start < 0.25 * sum(len(data) for data, *_ in before)


def test_a_save_that_does_not_read_back_prunes_nothing(place, monkeypatch):
    join = orbax_arrays.join

    def join_and_harm(store, *arguments):
        join(store, *arguments)
        del store["manifest.ocdbt"]

    saved_steps(place, 1)
    monkeypatch.setattr(orbax_arrays, "join", join_and_harm)
    with pytest.raises(OSError, match="does not read back whole"):
        resumed_steps(place, 2, keep=1)
    assert js.Checkpoints(place).restore(Tables())[0] == 1
    assert not [key for key in stores.open_store(place).list().result() if b"2/state" in key]


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EIO])
def test_only_a_full_disk_is_blamed_as_one(number, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "rename", fail)
    with pytest.raises(OSError, match=os.strerror(number)) as caught:
        saved_steps(tmp_path, 1)
    assert ("Free some space" in str(caught.value)) == (number in (errno.ENOSPC, errno.EDQUOT))


def test_large_tensors_are_cut_so_that_no_chunk_has_two_writers(tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_arrays, "_CHUNK_BYTES", 600)
    for rows, columns, (down, across) in itertools.product((14, 202), (6, 58), [(1, 2), (2, 1)]):
        values = np.random.default_rng(rows).random((rows, columns), "f")
        tensors = {"x": orbax_arrays.Tensor(values.shape, values.dtype, values.__getitem__)}
        store = stores.open_store(tmp_path / f"{rows}-{columns}-{down}")
        for process, (i, j) in enumerate(itertools.product(range(down), range(across))):
            high, wide = rows // down, columns // across
            region = (slice(i * high, (i + 1) * high), slice(j * wide, (j + 1) * wide))
            orbax_arrays.write(
                store, [orbax_arrays.LocalShards("x", tensors["x"], [region])], process, 0
            )
        orbax_arrays.join(store, ["x"], 2)
        found = orbax_arrays.read(store, orbax_arrays.spec_of(tensors), 2, "here")
        assert_close(found["x"].read(), values, 0)
