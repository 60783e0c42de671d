import json
import shutil

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import jaxshard as js
from jaxshard.checkpointing import extras
from tests.support import DROPOUT, PIPELINED, ROOT, assert_close, shard_shapes, text_batch, tiny

FIXTURES = [ROOT / f"tests/fixtures/checkpoints-v{version}" for version in (1, 2, 3)]


def trainee(mesh=None, transform=None, layers=3, **options):
    model = tiny(mesh=mesh, config=DROPOUT | {"n_layer": layers}, **options)
    js.add_lora(
        model, rank=2, alpha=2, targets=["c_attn", "lm_head"], dropout=0.1, rngs=nnx.Rngs(0)
    )
    model.train()
    optimizer = nnx.Optimizer(model, transform or optax.adam(0.01, eps=1e-4), wrt=nnx.Param)
    return model, js.place(optimizer, model.mesh)


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer):
    loss, grads = js.value_and_grad(model, text_batch(4), wrt=nnx.Param)
    optimizer.update(model, grads)
    return loss


@pytest.mark.slow
def test_training_goes_on_as_it_would_have_on_another_mesh(tmp_path):
    first, extra = trainee(), {"epoch": 3, "key": np.arange(2)}
    with js.Checkpoints(tmp_path, keep=2) as checkpoints:
        for number in range(1, 4):
            step(*first)  # which donates what the last save may still be writing
            checkpoints.save(number, *first, extra=extra)
        expected = [step(*first) for _ in range(2)]
        assert (checkpoints.steps, checkpoints.latest_step) == ([2, 3], 3)
        second = trainee(PIPELINED, pipeline_chunks=2, vocab_multiple=7)
        before = jax.tree.leaves(js.shardings(second))
        assert_close(checkpoints.restore(*second), (3, extra), 0)
        assert jax.tree.leaves(js.shardings(second)) == before
        assert shard_shapes(second[0].get_input_embeddings().embedding[...]) == {(28, 32)}
        checkpoints.save(4, *second)
        assert_close([step(*second) for _ in range(2)], expected, 1e-5)
        checkpoints.restore(*first)
        assert [step(*first) for _ in range(2)] == expected
    stored = json.loads((tmp_path / "4/about/jaxshard.json").read_text())["tensors"]
    assert stored["optimizer.opt_state.0.mu.transformer.wte.weight"]["shape"] == [101, 32]


class Own(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.linear, self.dropout = nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.norm, self.plain = nnx.BatchNorm(4, rngs=rngs), jax.numpy.full(4, seed + 0.5)

    def __call__(self):
        return self.dropout(self.norm(self.linear(np.eye(4, dtype="f")))) + self.plain[None]


@pytest.mark.each_jax
def test_a_model_of_ones_own_with_flax_random_state(tmp_path):
    model, other = Own(0), Own(1)
    model()
    with js.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(0, model, extra=jax.random.key(7))
    assert js.Checkpoints(tmp_path).restore(other)[1] == jax.random.key(7)
    assert_close((other(), other.norm.mean[...]), (model(), model.norm.mean[...]), 0)


def test_what_does_not_fit_changes_nothing(tmp_path):
    factored = optax.adafactor(min_dim_size_to_factor=8)
    with js.Checkpoints(tmp_path) as checkpoints:
        with pytest.raises(FileNotFoundError, match="no checkpoint for any step"):
            checkpoints.restore(tiny())
        model, optimizer = trainee(transform=factored, layers=1)
        checkpoints.save(5, model, optimizer)
        with pytest.raises(ValueError, match=r"Cannot save step 5.*holds \[5\]"):
            checkpoints.save(5, model)
        with pytest.raises(TypeError, match=r"extra\['data'\]\[1\] holds a range"):
            checkpoints.save(6, model, extra={"data": range(3)})
    assert checkpoints.restore(model, optimizer) == (5, None)
    plain = tiny(config=DROPOUT | {"n_layer": 1}, param_dtype="bfloat16")
    before = js.state_dict(plain)
    for arguments, message in (
        ((plain,), "nothing takes '.*lora_A.*same adapters"),
        ((model, trainee(layers=1)[1]), "lacks 'optimizer"),
    ):
        with pytest.raises(ValueError, match=message):
            checkpoints.restore(*arguments)
    assert_close(js.state_dict(plain), before, 0)
    with pytest.raises(FileNotFoundError, match=r"step 4, only for \[5\]"):
        checkpoints.restore(model, step=4)


def test_a_step_may_hold_only_extra(tmp_path):
    with js.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, nnx.Dict(), extra="position")
        assert checkpoints.restore(nnx.Dict()) == (1, "position")


def test_numbered_folders_of_other_things_are_not_taken_for_steps(tmp_path):
    with js.Checkpoints(tmp_path, keep=1) as checkpoints:
        checkpoints.save(1, Own(0))
    js.save_pretrained(tiny(), tmp_path / "2")
    with pytest.raises(FileExistsError, match="'model.safetensors', which would be deleted"):
        checkpoints.save(3, Own(0))


@pytest.mark.each_jax
def test_optimizers_that_mask_parameters(tmp_path):
    def optimizer_for(model):
        masked = optax.masked(optax.adam(0.1), lambda p: jax.tree.map(lambda a: a.ndim > 1, p))
        return nnx.Optimizer(model, optax.MultiSteps(masked, 2), wrt=nnx.Param)

    model, other = Own(0), Own(1)
    optimizer, restored = optimizer_for(model), optimizer_for(other)
    nnx.update(optimizer, jax.tree.map(lambda array: array + 1, nnx.state(optimizer)))
    with js.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, model, optimizer)
        checkpoints.restore(other, restored)
    assert_close(*(jax.tree.leaves(state) for state in (restored, optimizer)), 0)


def fixture_trainee():
    sizes = {"n_embd": 4, "n_head": 2, "n_inner": 4, "n_positions": 3, "vocab_size": 5}
    model = tiny(config=DROPOUT | sizes)
    js.add_lora(model, rank=1, alpha=1, targets=["c_attn"], rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.LoRAParam)


@pytest.mark.each_jax
@pytest.mark.parametrize("fixture", FIXTURES)
def test_each_format_version_opens_and_a_newer_one_does_not(fixture, tmp_path):
    model, optimizer = fixture_trainee()
    assert js.Checkpoints(fixture).restore(model, optimizer) == (7, {"seen": (1, b"two")})
    for value in js.state_dict(model).values():  # the fixture's weights count up from zero
        assert value.ravel().tolist() == list(range(value.size))
    assert {float(x) for leaf in jax.tree.leaves(optimizer) for x in leaf.ravel()} == {7}
    assert [layer.mlp_dropout.state[...].tolist() for layer in model.get_stack()] == [[7] * 6] * 2
    newer = shutil.copytree(fixture, tmp_path / "newer")
    (newer / "7/about/jaxshard.json").write_text('{"format_version": 4}')
    with pytest.raises(ValueError, match="format version 4.*Upgrade"):
        js.Checkpoints(newer).restore(model)


@pytest.mark.parametrize("fixture", FIXTURES[:2])
def test_an_earlier_release_s_steps_are_pruned_only_by_a_run_that_resumes(fixture, tmp_path):
    for name, left in (("new", [7, 8]), ("resumed", [8])):
        with js.Checkpoints(shutil.copytree(fixture, tmp_path / name), keep=1) as checkpoints:
            if name == "resumed":
                checkpoints.restore(fixture_trainee()[0])
            checkpoints.save(8, Own(0))
            assert checkpoints.steps == left


def test_orbax_alone_reads_a_step_and_its_base(tmp_path):
    js.Checkpoints(FIXTURES[0]).restore(model := fixture_trainee()[0])
    with js.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(7, model)
    listed = json.loads((tmp_path / "7/about/jaxshard.json").read_text())["tensors"]
    handler, found = ocp.PyTreeCheckpointer(), {}
    for folder in ("7", listed["model.transformer.wte.weight"]["base"]):
        names = handler.metadata(tmp_path / folder / "state").item_metadata.tree
        as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
        found |= handler.restore(tmp_path / folder / "state", restore_args=as_numpy)
    assert found.keys() == listed.keys()
    assert found["model.transformer.wte.weight"].tolist() == np.arange(20).reshape(5, 4).tolist()


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()


@settings(max_examples=50)
@given(
    st.recursive(
        _SCALARS
        | arrays.arrays(st.sampled_from("?bifd"), arrays.array_shapes(min_dims=0, min_side=0)),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(_SCALARS, inner),
        max_leaves=6,
    )
)
def test_extra_comes_back_exactly(extra):
    assert repr(extras.decode(json.loads(json.dumps(extras.encode(extra))))) == repr(extra)
