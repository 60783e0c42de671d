"""Two runs in one place, and a run that dies."""

import collections
import errno
import itertools
import os
import shutil
import signal

import pytest
import tensorstore

import jaxshard as js
from jaxshard.checkpointing import locks
from jaxshard.checkpointing.state import TrainState
from jaxshard.io.formats import orbax_arrays, stores
from tests.support import run_python, wide
from tests.support.steps import Tables, holds, resumed_steps, saved_steps


@pytest.mark.parametrize("place", ["folder", wide("gs"), "s3"], indirect=True)
def test_the_second_writer_is_refused_and_readers_are_not(place):
    with js.Checkpoints(place) as first, js.Checkpoints(place) as second:
        first.save(5, Tables(5))
        first.wait()
        with pytest.raises(FileExistsError, match="Another run is writing"):
            second.save(6, Tables(6))
        model = Tables()
        assert second.restore(model)[0] == 5 and holds(model, 5)
        first.save(7, Tables(7))
        first.close()
        with pytest.raises(FileExistsError, match="has saved step 7 .* Restore that step"):
            second.save(8, model)
        saved_steps(place, 8)  # so the refused one holds no lock
        second.restore(model)
        second.save(9, model)
        assert second.steps == [5, 7, 8, 9]


def test_a_writer_that_is_dropped_gives_way(place):
    for step in (1, 2):  # as when a notebook's cell runs again
        checkpoints = js.Checkpoints(place)
        checkpoints.save(step, Tables())
        assert checkpoints.latest_step == step


# Its child, like a data loader's worker, outlives it.
DYING = """
import os, signal, sys, time
import jaxshard as js
from tests.support.steps import Tables

checkpoints = js.Checkpoints(sys.argv[1])
assert "orbax.checkpoint" not in sys.modules  # which only a save should pay for
checkpoints.save(1, Tables(1)), checkpoints.wait()
if os.fork() == 0:
    os.close(1), os.close(2), time.sleep(10), os._exit(0)
checkpoints._storage.finish = lambda _: os.kill(os.getpid(), signal.SIGKILL)
checkpoints.save(2, Tables(0)), checkpoints.wait()
"""


def test_a_killed_run_leaves_no_lock_and_no_half_step(place):
    assert run_python("-c", DYING, place, check=False).returncode == -signal.SIGKILL
    assert js.Checkpoints(place).steps == [1]
    saved_steps(place, 2)
    assert js.Checkpoints(place).restore(model := Tables())[0] == 2 and holds(model, 2)


@pytest.mark.parametrize("place", ["gs"], indirect=True)
@pytest.mark.parametrize("stalls_in", [wide((TrainState, "to_host")), (orbax_arrays, "write")])
def test_a_writer_that_stood_still_leaves_its_successor_s_step_be(stalls_in, place, monkeypatch):
    original = getattr(*stalls_in)

    def overtaken(*arguments):
        monkeypatch.setattr(*stalls_in, original)
        saved_steps(place, 1)
        return original(*arguments)

    monkeypatch.setattr(locks, "_keep_alive", lambda _: None)
    monkeypatch.setattr(*stalls_in, overtaken)
    with pytest.raises(FileExistsError, match="Another run"), js.Checkpoints(place) as stalled:
        stalled.save(1, Tables(9))
    js.Checkpoints(place).restore(model := Tables())
    assert holds(model, 1)


def test_of_two_fresh_runs_the_slower_is_refused(tmp_path):
    with js.Checkpoints(tmp_path) as slower:
        assert slower.latest_step is None
        saved_steps(tmp_path, 0)
        with pytest.raises(FileExistsError, match="has saved step 0"):
            slower.save(10, Tables())


@pytest.mark.parametrize("place", ["gs"], indirect=True)
def test_a_write_that_succeeds_and_is_retried_is_no_other_writer(place, servers, monkeypatch):
    writes = collections.Counter()

    def loses_answer(name):
        writes[name] += 1
        return writes[name] == 1 or name.endswith(locks._NAME)

    monkeypatch.setattr(servers, "loses_answer", loses_answer)
    with js.Checkpoints(saved_steps(place, 1, 2, keep=1)) as checkpoints:
        assert checkpoints.restore(model := Tables())[0] == 2 and holds(model, 2)
        checkpoints.save(3, Tables(3))
        with pytest.raises(FileExistsError, match="Another run is writing"):
            saved_steps(place, 4)
        assert checkpoints.steps == [2, 3]


@pytest.mark.parametrize("place", ["folder"], indirect=True)
def test_a_file_system_without_locks_keeps_a_second_run_out_too(place, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(locks.filelock.FileLock, "acquire", refuse)
    with js.Checkpoints(place) as first:
        first.save(1, Tables(1))
        with pytest.raises(FileExistsError, match="Another run is writing"):
            saved_steps(place, 2)
    assert js.Checkpoints(saved_steps(place, 2)).steps == [1, 2]


class Death(BaseException):
    pass


@pytest.mark.wide  # test_bases.py dies at coarser points
def test_death_at_any_point_of_pruning_leaves_whole_steps(tmp_path, monkeypatch):
    saved_steps(tmp_path / "start", 1, 2)
    for fatal in itertools.count():
        folder, calls = (
            shutil.copytree(tmp_path / "start", tmp_path / str(fatal)),
            itertools.count(),
        )

        def mortal(function, calls=calls, fatal=fatal):
            def call(*args, **kwargs):
                if next(calls) == fatal:
                    raise Death
                return function(*args, **kwargs)

            return call

        with monkeypatch.context() as patch, js.Checkpoints(folder, keep=1) as checkpoints:
            checkpoints.restore(Tables())
            checkpoints.save(3, Tables(3))
            for name in ("rename", "unlink"):
                patch.setattr(os, name, mortal(getattr(os, name)))
            try:
                checkpoints.wait()
                patch.undo()
                break
            except Death:
                patch.undo()
        for step in (steps := checkpoints.steps):
            assert checkpoints.restore(model := Tables(), step=step)[0] and holds(model, step)
        assert steps and resumed_steps(folder, 4, keep=1)
        assert [name for name in os.listdir(folder) if "writer" not in name] == ["4"]
    assert fatal > 15


@pytest.mark.parametrize("place", ["gs", wide("s3")], indirect=True)
def test_a_bucket_unlists_a_step_before_it_deletes_it(place, monkeypatch):
    write = tensorstore.KvStore.write

    def die_after_one_deletion(store, key, value, **options):
        written = write(store, key, value, **options)
        if value is None and store.path.endswith("/1/"):
            written.result()
            raise Death
        return written

    saved_steps(place, 1)
    with monkeypatch.context() as patch, pytest.raises(Death):
        patch.setattr(tensorstore.KvStore, "write", die_after_one_deletion)
        resumed_steps(place, 2, keep=1)
    assert js.Checkpoints(place).steps == [2]
    resumed_steps(place, 3, keep=1)
    assert {key[:2] for key in stores.open_store(place).list().result()} == {b"3/"}


@pytest.mark.parametrize("scheme", ["gs", wide("s3")])
def test_a_bucket_that_is_not_there_is_named(scheme, servers):
    with pytest.raises(OSError, match="no-such.*(NOT_FOUND|bucket's name)"):
        saved_steps(f"{scheme}://no-such/run", 1)
    with pytest.raises(ValueError, match="no valid bucket"):
        js.Checkpoints(f"{scheme}://")
