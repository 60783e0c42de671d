"""`js.jit` does what `nnx.jit` with donation does, and never runs a stale program."""

import weakref

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxshard as js
from tests.support import (
    DROPOUT,
    SHARDED,
    assert_close,
    compilations,
    h100,
    run_python,
    text_batch,
    tiny,
)

pytestmark = pytest.mark.each_jax


class Counter(nnx.Module):
    def __init__(self):
        self.count, self.frozen = nnx.Variable(jnp.zeros(2)), nnx.Param(jnp.ones(2))
        self.table, self.gain, self.parts = jnp.ones(2), 1.0, nnx.List([])
        self.steps = [{"more": 0}]


def counting():
    traces = []

    @js.jit(static_argnames="twice")
    def step(counter, by, twice=False):
        traces.append(True)
        more = sum(part[...] for part in counter.parts) + getattr(counter.frozen, "bonus", 0)
        more += sum(each["more"] for each in counter.steps)
        gain = counter.gain * counter.table * counter.frozen[...]
        counter.count[...] += by * gain * (1 + twice) + more
        return counter.count[0]

    return step, traces


def test_it_trains_as_nnx_jit_does_on_a_mesh_and_compiles_once():
    def step(model, optimizer, batch):
        loss, grads = js.value_and_grad(model, batch)
        optimizer.update(model, grads)
        return loss

    found = []
    for jitted in (ours := js.jit(step), nnx.jit(step)):
        model = tiny(config=DROPOUT | {"n_layer": 1}, mesh=SHARDED)
        model.train()
        optimizer = js.place(nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param), model.mesh)
        losses = [jitted(model, optimizer, text_batch())]
        with compilations() as compiled:
            losses += [jitted(model, optimizer, text_batch()) for _ in range(2)]
        assert not (compiled and jitted is ours)
        found.append((losses, js.state_dict(model), optimizer.step[...]))
    assert_close(*found, 1e-6)


def test_only_what_changes_is_donated():
    (step, traces), counter = counting(), Counter()
    count, frozen = counter.count.get_value(), counter.frozen.get_value()
    assert [float(step(counter, by)) for by in (1.0, 2.0)] == [1, 3] and len(traces) == 1
    assert count.is_deleted() and counter.frozen.get_value() is frozen and not frozen.is_deleted()


@pytest.mark.parametrize(
    "edit",
    [
        lambda counter: setattr(counter, "gain", 5.0),
        lambda counter: setattr(counter, "table", jnp.full(2, 5.0)),
        lambda counter: setattr(counter, "frozen", nnx.Param(jnp.full(2, 5.0))),
        lambda counter: counter.frozen.set_value(jnp.full(2, 5.0)),
        lambda counter: counter.frozen.set_metadata(bonus=4),
        lambda counter: counter.steps[0].update(more=4),
        lambda counter: counter.steps.append({"more": 4}),
        lambda counter: counter.parts.append(nnx.Param(jnp.full(2, 4.0))),
    ],
)
def test_an_edit_between_calls_is_seen(edit):
    (step, _), counter = counting(), Counter()
    step(counter, 1.0)
    edit(counter)
    assert step(counter, 1.0) == 6 == counter.count[1]


def test_a_structure_that_comes_back_is_not_traced_again():
    (step, traces), counter = counting(), Counter()
    for gain in (1.0, 2.0, 1.0, 2.0):
        counter.gain = gain
        step(counter, 1.0)
    assert step(Counter(), 1.0) == 1 and counter.count[0] == 6 and len(traces) == 2
    assert step(counter, 1.0, twice=True) == 10


def test_modules_and_variables_anywhere_in_the_arguments_are_updated_once():
    @js.jit
    def step(first, *, rest):
        for variable in (first.count, rest["same"].count, rest["lone"]):
            variable[...] += 1

    counter, lone = Counter(), nnx.Variable(jnp.zeros(()))
    for _ in range(2):
        step(counter, rest={"same": counter, "lone": lone, "array": np.ones(2)})
    assert (counter.count[0], lone[...]) == (4, 2)


def test_inputs_of_another_shape_may_change_other_variables():
    @js.jit
    def step(counter, x):
        (counter.count if len(x) == 1 else counter.frozen)[...] += 1

    counter = Counter()
    for size in (1, 2, 2):
        step(counter, np.ones(size))
    assert (counter.count[0], counter.frozen[0]) == (1, 3)


def test_inside_another_transform_it_is_the_plain_function():
    (step, _), counter = counting(), Counter()
    assert nnx.jit(lambda counter: step(counter, 2.0))(counter) == 2 == counter.count[0]


@pytest.mark.parametrize(("name", "value"), [("gain", 2.0), ("table", jnp.zeros(2))])
def test_a_change_that_would_be_lost_is_refused(name, value):
    with pytest.raises(ValueError, match="sets an attribute.*use nnx.jit"):
        js.jit(lambda counter: setattr(counter, name, value))(Counter())


def test_what_would_go_stale_or_be_deleted_is_refused():
    (step, _), counter = counting(), Counter()
    for stale in (counter, counter.train):
        with pytest.raises(ValueError, match="Pass the module as an argument"):
            js.jit(stale)
    with pytest.raises(ValueError, match="leave it out of the result"):
        js.jit(lambda counter: (counter, 0))(counter)
    with pytest.raises(ValueError, match="js.copy_model"):
        js.jit(lambda first, _: step(first, 1.0))(counter, nnx.clone(counter))


def test_a_method_with_a_static_argument_that_reads_a_variable_of_several_arrays():
    class Pair(nnx.Module):
        def __init__(self):
            self.both = nnx.Variable((jnp.ones((), int), jnp.ones((), int)))

        @js.jit(static_argnames="times")
        def total(self, times):
            return times * sum(self.both.get_value())

    pair = Pair()
    before = pair.both.get_value()
    assert [pair.total(times=each).dtype for each in (1, 1.0)] == [jnp.int32, jnp.float32]
    assert not before[0].is_deleted()


@pytest.mark.parametrize(
    "values", [((1,), (1.0,)), (np.int32(1), np.float32(1)), (np.int32(1), np.int32(2))]
)
def test_static_arguments_that_differ_in_type_or_value_are_traced_apart(values):
    traced = []
    step = js.jit(static_argnames="value")(lambda value: traced.append(repr(value)))
    for value in values * 2:
        step(value=value)
    assert traced == list(map(repr, values))


def test_it_does_not_keep_a_deleted_model_s_weights():
    (step, _), counter = counting(), Counter()
    step(counter, 1.0)
    weights = weakref.ref(counter.frozen.get_value())
    del counter
    assert weights() is None


def test_mixed_is_float32_on_a_cpu():
    model = tiny(dtype="mixed")
    assert (model.dtype, model.param_dtype) == (jnp.float32, jnp.float32)


@pytest.mark.h100
def test_on_a_gpu_mixed_is_bfloat16_and_the_step_gets_our_compiler_options():
    model = h100.model(tiny().config, mesh := h100.mesh(), dtype="mixed")
    assert (model.dtype, model.param_dtype) == (jnp.bfloat16, jnp.float32)
    step = js.jit(compiler_options={"xla_gpu_enable_triton_gemm": False})(lambda model: 0)
    given = dict(step.trace(model)._params["compiler_options_kvs"])
    assert given == js.compiler_options(mesh) | {"xla_gpu_enable_triton_gemm": False}
    assert len(given) > 1


@pytest.mark.slow
def test_a_second_process_finds_its_program_in_the_cache(tmp_path):
    code = """
import jax
from jaxshard.core.compilation_cache import enable_compilation_cache
jax.monitoring.register_event_listener(lambda event, **_: print(event))
print(enable_compilation_cache())
jax.jit(lambda x: x * 2)(1.0)
"""
    env = {"JAX_COMPILATION_CACHE_DIR": None, "XDG_CACHE_HOME": str(tmp_path)}
    env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    first, second = (run_python("-c", code, **env).stdout for _ in range(2))
    assert str(tmp_path / "jaxshard/compiled") in first
    assert ("cache_hits" in first, "cache_hits" in second) == (False, True)
