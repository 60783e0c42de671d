"""Restoring into something else than was saved, and several models in one step."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.checkpointing import settings
from jaxshard.checkpointing.state import TrainState
from jaxshard.io.load import abstract_model
from jaxshard.layers.rotary import Rotary
from tests.support import (
    DROPOUT,
    FLAN,
    PIPELINED,
    SHARDED,
    assert_close,
    config_for,
    mesh_of,
    shard_shapes,
    tiny,
    wide,
)
from tests.support.steps import Tables, holds

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}


def qwen(alpha=4, **options):
    model = js.from_config(config_for("Qwen2ForCausalLM"), rngs=nnx.Rngs(0), **options)
    js.add_lora(model, rank=2, alpha=alpha, targets=["q_proj"], rngs=nnx.Rngs(0))
    return model


@pytest.fixture(scope="module")
def of_qwen(tmp_path_factory):
    with js.Checkpoints(tmp_path_factory.mktemp("qwen")) as checkpoints:
        checkpoints.save(1, qwen())
    return checkpoints


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (
            {"num_attention_heads": 2, "num_key_value_heads": 1},
            "num_attention_heads num_key_value_heads",
        ),
        ({"rope_theta": 5e5}, "rope_theta"),
        ({"is_causal": False}, "is_causal"),
        ({"alpha": 32}, "lora_alpha"),
        (
            {"max_position_embeddings": 128, "rope_scaling": YARN},
            "max_position_embeddings rope_parameters",
        ),
    ],
)
def test_another_model_is_refused_by_name_unless_it_is_meant(change, names, of_qwen):
    model, names = qwen(**change), names.split()
    for left_out in names:
        with pytest.raises(ValueError, match=f"{left_out}.* was .* and is .*allow_changes"):
            of_qwen.restore(model, allow_changes=set(names) - {left_out})
    for allowed in (names, True):
        assert of_qwen.restore(model, allow_changes=allowed) == (1, None)


def test_what_may_differ(of_qwen):
    options = {"remat": True, "dtype": "bfloat16", "param_dtype": "bfloat16", "vocab_multiple": 3}
    options |= {"attention_dropout": 0.1, "pad_token_id": 0, "attention": "reference"}
    model = qwen(mesh=mesh_of(SHARDED), **options)
    with pytest.raises(ValueError, match="from float32 to bfloat16.*param_dtype='float32'"):
        of_qwen.restore(model)
    assert of_qwen.restore(model, allow_changes="param_dtype") == (1, None)


def test_no_bit_is_lost_unless_that_is_meant(tmp_path):
    def trainee(dtype, mu_dtype):
        model = nnx.Dict(w=nnx.Param(jax.numpy.zeros(4, dtype)))
        return model, nnx.Optimizer(model, optax.adam(0.1, mu_dtype=mu_dtype), wrt=nnx.Param)

    def stored(step, dtype, weights, momentum=0.0):
        model, optimizer = trainee(dtype, "float32")
        model.w[...] = jax.numpy.array(weights, dtype)
        optimizer.opt_state[0].mu["w"][...] += momentum
        with js.Checkpoints(tmp_path / str(step)) as checkpoints:
            checkpoints.save(step, model, optimizer)
        return checkpoints

    exact = [1.5, -(2.0**100), np.inf, np.nan]
    for step, (was, weights, momentum, now, name) in enumerate(
        [
            ("float32", [0, 0, 0, 1 + 2**-20], 0, "bfloat16", "'model.w'"),
            ("float16", [0, 0, 0, 1 + 2**-10], 0, "bfloat16", "'model.w'"),
            ("bfloat16", [0, 0, 0, 2**-30], 0, "float16", "'model.w'"),
            ("float32", [0, 0, 0, 1e6], 0, "float16", "'model.w'"),
            ("float32", exact, 0.1, "float32", r"mu\.w'"),
        ]
    ):
        model, optimizer = trainee(now, "bfloat16")
        with pytest.raises(ValueError, match=f"would round .*{name}"):
            stored(step, was, weights, momentum).restore(model, optimizer)
        assert not model.w[...].any()
    for step, was, now in ((8, "float32", "bfloat16"), (9, "bfloat16", "float32")):
        stored(step, was, exact).restore(model := trainee(now, None)[0])
        np.testing.assert_array_equal(np.asarray(model.w[...], "f"), np.array(exact, "f"))
    with pytest.raises(ValueError, match="'model.seen' holds numbers beyond JAX's int32"):
        js.Checkpoints(tmp_path).save(10, nnx.Dict(seen=nnx.Variable(np.array([2**32 + 5]))))


def test_dropout_may_be_switched_off(tmp_path):
    with js.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, model := tiny(config=DROPOUT))
        checkpoints.restore(plain := tiny())
    assert_close(js.state_dict(plain), js.state_dict(model), 0)


def record(model, transform=None):
    optimizers = {"optimizer": nnx.Optimizer(model, transform, wrt=nnx.Param)} if transform else {}
    return settings.record(TrainState({"model": model}, optimizers, []))


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("GPT2LMHeadModel", {}),
        *(wide(name, {}) for name in ("Qwen3ForCausalLM", "OPTForCausalLM")),
        *(wide(name, {}) for name in ("SamModel", "SiglipModel", "Blip2ForConditionalGeneration")),
        wide("T5ForConditionalGeneration", FLAN),
        wide("T5ForConditionalGeneration", {}),
    ],
)
def test_an_export_is_still_the_same_model(architecture, config, tmp_path):
    model = tiny(architecture, config=config)
    js.save_pretrained(model, tmp_path)
    settings.check(record(model), record(js.from_pretrained(tmp_path)), (), "it")


def test_a_part_of_a_composite_model_is_named():
    config = config_for("SiglipModel")
    other = abstract_model(config, vision_config={"num_attention_heads": 1})
    with pytest.raises(ValueError, match="model.vision_config.num_attention_heads was"):
        settings.check(record(abstract_model(config)), record(other), (), "it")


@pytest.mark.parametrize(("heads", "theta", "name"), [(4, 1e4, "head_dim"), (2, 1e6, "rotary")])
def test_a_model_of_ones_own(heads, theta, name):
    def own(heads, theta):
        rotary = Rotary.build(16 // heads, {"rope_theta": theta})

        def layer(rngs):
            return js.layers.Attention(16, heads, rotary=rotary, rngs=rngs)

        return record(nnx.Dict(stack=js.layers.LayerStack(layer, 2, rngs=nnx.Rngs(0))))

    with pytest.raises(ValueError, match=rf"model\.stack\.layers\.0\.{name} was"):
        settings.check(own(2, 1e4), own(heads, theta), (), "it")


OPTIMIZERS = [
    *(optax.adam, optax.adamw, optax.nadam, optax.radam, optax.lamb, optax.adabelief, optax.adamax),
    *(
        optax.sgd,
        optax.adafactor,
        optax.lion,
        optax.contrib.muon,
        optax.contrib.schedule_free_adamw,
    ),
    lambda rate: optax.adam(rate, b2=0.95),
    lambda rate: optax.adam(rate, b2=np.float32(0.5)),
    lambda rate: optax.MultiSteps(optax.adam(rate), 8),
    lambda rate: optax.sgd(rate, 0.9),
    lambda rate: optax.chain(optax.clip_by_global_norm(1), optax.adam(rate)),
    lambda rate: optax.MultiSteps(optax.adam(rate), 2),
    lambda rate: optax.MultiSteps(optax.lamb(rate), 2),
    lambda rate: optax.inject_hyperparams(optax.adam)(rate),
    lambda rate: optax.inject_hyperparams(optax.radam)(rate),
    lambda rate: optax.apply_if_finite(optax.adam(rate), 3),
    lambda rate: optax.apply_if_finite(optax.lamb(rate), 3),
]


def test_optimizers_are_told_apart_and_learning_rates_are_not():
    model = Tables()
    records = [record(model, make(0.1)) for make in OPTIMIZERS]
    for make, own in zip(OPTIMIZERS, records, strict=True):
        for rate in (3e-4, *[optax.linear_schedule(0.2, 0, 9)] * ("free" not in repr(make))):
            settings.check(own, record(model, make(rate)), (), "it")
        for other in (other for other in records if other is not own):
            with pytest.raises(ValueError, match="optimizer"):
                settings.check(own, other, (), "it")


def test_allowing_another_optimizer_does_not_allow_other_numbers():
    before, after = (record(Tables(), each) for each in (optax.adam(1), optax.adamw(1, b2=0.9)))
    with pytest.raises(ValueError, match=r"allow_changes=\['b2'\]"):
        settings.check(before, after, ["optimizer"], "it")


def test_a_schedule_may_replace_a_constant_rate_and_starts_at_the_step(tmp_path):
    def trainee(rate):
        return (model := Tables()), nnx.Optimizer(model, optax.adam(rate), wrt=nnx.Param)

    constant, scheduled = trainee(0.1), trainee(optax.linear_schedule(0.1, 0, 10))
    for _ in range(3):
        constant[1].update(constant[0], nnx.state(Tables(1)))
    with js.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(3, *constant)
        checkpoints.restore(*scheduled)
        assert scheduled[1].opt_state[1].count[...] == 3
        checkpoints.save(4, *scheduled)
        assert checkpoints.restore(*constant)[0] == 4
        lamb = nnx.Optimizer(constant[0], optax.lamb(0.1), wrt=nnx.Param)
        with pytest.raises(ValueError, match="was 'scale_by_adam' and is .*trust_ratio"):
            checkpoints.restore(constant[0], lamb)


@pytest.mark.each_jax
def test_several_models_in_one_step(tmp_path):
    def run(shift, mesh=None):
        models = {"policy": tiny(mesh=mesh), "ema": tiny(vocab_multiple=7), "critic": Tables()}
        optimizers = {
            name: nnx.Optimizer(models[of], optax.adam(0.1), wrt=nnx.Param)
            for name, of in (("policy", "policy"), ("value", "critic"))
        }
        for number, part in enumerate((*models.values(), *optimizers.values()), 1):
            nnx.update(part, jax.tree.map(lambda a, n=number: a + n * shift, nnx.state(part)))
        return models, optimizers

    saved, other = run(1), run(0, PIPELINED)
    with js.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, *saved)
        checkpoints.restore(*other)
    for name, model in saved[0].items():
        assert_close(js.state_dict(other[0][name]), js.state_dict(model), 0)
    assert shard_shapes(other[0]["policy"].get_input_embeddings().embedding[...]) == {(32, 32)}
    assert [int(optimizer.step[...]) for optimizer in other[1].values()] == [4, 5]
    assert np.all(other[1]["value"].opt_state[0].mu["a"][...] == 5)
    checkpoints.restore({"ema": (alone := tiny())})
    assert_close(js.state_dict(alone), js.state_dict(saved[0]["ema"]), 0)
    for wrong, message in (
        (alone, "no 'model' in step 1.*'models.ema'"),
        ({"critic": (critic := Tables(7)), "actor": alone}, "no 'models.actor'"),
        ({"a.b": alone}, "cannot name a model"),
        ({}, "empty"),
    ):
        with pytest.raises(ValueError, match=message):
            checkpoints.restore(wrong)
    assert holds(critic, 7)
