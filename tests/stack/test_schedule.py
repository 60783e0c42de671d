import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxshard as js
from jaxshard.stack.pipeline.schedule import layer_slots

stages, microbatches, chunks = st.integers(1, 6), st.integers(1, 20), st.integers(1, 3)


@given(st.sampled_from(["gpipe", "1f1b"]), stages, microbatches, chunks)
def test_every_pass_runs_once_and_one_tick_after_its_input(name, stages, microbatches, chunks):
    schedule = js.Schedule(name, stages, microbatches, chunks)
    for microbatch in range(microbatches):
        ticks = []
        for work in (schedule.forward, schedule.backward):
            tick, stage = np.nonzero(work.microbatch == microbatch)
            ticks.append((tick, work.chunk[tick, stage] * stages + stage))
        (forward, depths), (backward, back_depths) = ticks
        assert list(depths) == list(back_depths[::-1]) == list(range(stages * chunks))
        assert (np.diff(forward) == 1).all() and (np.diff(backward) == 1).all()
        assert backward[0] >= forward[-1]
        assert list(schedule.waits[backward, back_depths % stages]) == list(
            backward - forward[::-1]
        )


@given(stages, microbatches)
def test_idle_share(stages, microbatches):
    for name in ("gpipe", "1f1b"):
        share = js.Schedule(name, stages, microbatches).idle_share
        assert share == pytest.approx((stages - 1) / (microbatches + stages - 1))


@given(st.integers(2, 6), st.integers(1, 4), st.integers(2, 3))
def test_interleaving_lowers_it(stages, groups, chunks):
    microbatches = stages * groups
    share = js.Schedule("interleaved", stages, microbatches, chunks).idle_share
    assert share == pytest.approx((stages - 1) / (microbatches * chunks + stages - 1))
    assert share < js.Schedule("1f1b", stages, microbatches).idle_share


def test_1f1b_keeps_few_microbatches_waiting():
    assert [js.Schedule("1f1b", 4, count).waits.max() for count in (8, 32)] == [6, 6]
    assert js.Schedule("gpipe", 4, 32).waits.max() > 32


def test_drawing():
    assert str(js.Schedule("1f1b", 2, 2)) == "stage 0: F0 F1 .  .  B0 B1\nstage 1: .  F0 B0 F1 B1 ."


@given(st.integers(1, 40), stages, chunks)
def test_no_layer_is_lost(layers, stages, chunks):
    in_running_order = np.reshape(
        layer_slots(layers, stages, chunks), (stages, chunks, -1)
    ).swapaxes(0, 1)
    assert list(in_running_order[in_running_order >= 0]) == list(range(layers))
    assert np.ptp((in_running_order >= 0).sum(-1)) <= 1


def test_bad_schedules():
    with pytest.raises(ValueError, match="pipeline_chunks=2"):
        js.Schedule("interleaved", 2, 4)
    with pytest.raises(ValueError, match="gpipe, 1f1b, interleaved"):
        js.Schedule("zero-bubble", 2, 4)
