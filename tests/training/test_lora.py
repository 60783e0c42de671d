import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxshard as js
from tests.support import (
    DROPOUT,
    assert_close,
    loss_and_grads,
    mesh_of,
    oracle,
    shard_shapes,
    text_batch,
    tiny,
)
from tests.support.vision import pixels

IDS = {"input_ids": np.maximum(text_batch()["input_ids"], 1)}
UNEVEN = {
    "num_attention_heads": 6,
    "hidden_size": 24,
    "intermediate_size": 21,
    "num_hidden_layers": 3,
}


def with_lora(model, **options):
    """Adapters that change the output, and that are alike on every mesh."""
    js.add_lora(model, **{"rank": 2, "alpha": 6, "rngs": nnx.Rngs(0)} | options)
    ups = {name: up for name, up in js.state_dict(model).items() if ".lora_B." in name}
    drawn = {name: np.random.default_rng(0).normal(size=up.shape) / 5 for name, up in ups.items()}
    js.load_state_dict(model, drawn, strict=False)
    return model


def logits(model, batch=IDS):
    return nnx.jit(lambda model: model(**batch).logits)(model)


def peft_with_noise(model, **options):
    import copy

    import peft

    wrapped = peft.get_peft_model(
        copy.deepcopy(model), peft.LoraConfig(r=2, lora_alpha=6, **options)
    )
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.2)
    return wrapped.eval()


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("architecture", "config", "options", "mesh"),
    [
        (
            "GPT2LMHeadModel",
            {},
            {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
            "data=2,pipeline=2",
        ),
        (
            "Qwen2ForCausalLM",
            UNEVEN,
            {"target_modules": "all-linear", "use_rslora": True},
            "fsdp=2,tensor=4",
        ),
    ],
)
def test_peft_adapters_load_and_train(architecture, config, options, mesh, tmp_path):
    base, folder = oracle.checkpoint(architecture, **config)
    theirs = peft_with_noise(base, **options)
    theirs.save_pretrained(tmp_path)
    model = js.from_pretrained(folder, mesh=mesh_of(mesh))
    js.load_lora(model, tmp_path)
    loss, grads = oracle.loss_and_grads(theirs, text_batch())
    grads = {
        n.removeprefix("base_model.model.").replace(".default", ""): g for n, g in grads.items()
    }
    assert_close(
        loss_and_grads(model, text_batch(), wrt=nnx.LoRAParam, microbatches=2), (loss, grads)
    )


@pytest.mark.oracle
def test_a_peft_classifier_with_some_layers_adapted(tmp_path):
    base, folder = oracle.checkpoint("Qwen2ForSequenceClassification", num_labels=3, pad_token_id=0)
    theirs = peft_with_noise(base, task_type="SEQ_CLS", layers_to_transform=[1])
    theirs.save_pretrained(tmp_path)
    model = js.from_pretrained(folder)
    js.load_lora(model, tmp_path)
    assert_close(logits(model), oracle.numpy(oracle.call(theirs, IDS).logits))


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("architecture", "config", "targets"),
    [
        ("GPT2LMHeadModel", {}, ["c_attn", "mlp.c_proj", "lm_head"]),
        ("Qwen2ForSequenceClassification", {"num_labels": 3, "pad_token_id": 0}, ["q_proj"]),
        ("SiglipForImageClassification", {}, None),
        ("SamModel", {}, ["qkv", "q_proj"]),
    ],
)
def test_peft_opens_our_adapters(architecture, config, targets, tmp_path, recwarn):
    import copy

    import peft

    base, folder = oracle.checkpoint(architecture, **config)
    model = with_lora(js.from_pretrained(folder), targets=targets)
    for name in ("score", "classifier"):
        if hasattr(model, name):
            assert isinstance(getattr(model, name).kernel, nnx.LoRAParam)
            getattr(model, name).kernel[...] *= 2
    js.save_lora(model, tmp_path)
    batch = {"Sam": {"pixel_values": pixels(1, 20)}, "Sig": {"pixel_values": pixels(2, 14)}}.get(
        architecture[:3], IDS
    )
    found, before = model(**batch)[0], oracle.numpy(oracle.call(base, batch)[0])
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert_close(found, oracle.numpy(oracle.call(theirs, batch)[0]))
    assert not np.allclose(found, before, rtol=0.01)
    assert not [warning for warning in recwarn if "missing" in str(warning.message)]


@pytest.mark.each_jax
def test_adapters_are_sharded_like_their_layers_and_alone_have_state():
    model = tiny(mesh="fsdp=2,pipeline=2,tensor=2")
    mask = js.decay_mask(model)
    js.add_lora(model, rank=2, alpha=4, targets=["c_attn", "mlp.c_proj"], rngs=nnx.Rngs(0))
    column, row = model.get_stack()[1].attention.qkv.adapter, model.get_stack()[0].mlp.down.adapter
    found = [shard_shapes(weight[...]) for weight in (column.down, column.up, row.down, row.up)]
    assert found == [{(8, 2)}, {(1, 48)}, {(32, 2)}, {(1, 16)}]
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.LoRAParam)
    assert len(jax.tree.leaves(optimizer.opt_state[0].mu)) == 8
    assert jax.tree.leaves(mask(nnx.state(model, nnx.LoRAParam))) == [True] * 8
    with pytest.warns(UserWarning, match="wrt=nnx.LoRAParam"):
        nnx.eval_shape(lambda model: js.value_and_grad(model, text_batch()), model)


def test_adapter_dropout_does_not_depend_on_the_mesh():
    def run(mesh, microbatches):
        model = with_lora(
            tiny("Qwen2ForCausalLM", mesh, UNEVEN), targets=["o_proj", "lm_head"], dropout=0.3
        )
        model.train()
        return loss_and_grads(model, text_batch(), wrt=nnx.LoRAParam, microbatches=microbatches)

    assert_close(run("data=2,tensor=4", 2), run(None, 1))


@pytest.mark.each_jax
def test_merging_saving_and_switching_off(tmp_path):
    plain, model = (
        tiny(),
        with_lora(tiny(mesh="pipeline=2,tensor=2"), targets=["c_attn", "c_fc", "lm_head"]),
    )
    adapted = logits(model)
    assert_close(logits(js.without_lora(model)), logits(plain))
    with pytest.raises(ValueError, match="merge_lora.*save_lora"):
        js.save_pretrained(model, tmp_path)
    js.save_lora(model, tmp_path)
    clone = nnx.clone(model)
    js.merge_lora(model)
    assert clone.config.tie_word_embeddings
    assert shard_shapes(model.model.stack[0].mlp.up.kernel[...]) == {(16, 64)}
    with pytest.warns(UserWarning, match="not applied twice"):
        js.save_pretrained(model, tmp_path)
    assert [path.parent.name for path in tmp_path.rglob("adapter_*")] == ["adapter"] * 2
    merged = js.from_pretrained(tmp_path)
    assert not merged.config.tie_word_embeddings
    assert_close(logits(merged), adapted)


@pytest.mark.each_jax
def test_a_dpo_step_on_a_pipeline():
    model = tiny(mesh="data=2,pipeline=2")
    js.add_lora(model, rank=4, alpha=8, targets=["c_attn"], rngs=nnx.Rngs(0))
    optimizer = js.place(nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.LoRAParam), model.mesh)

    def dpo(output, part):
        chosen, rejected = (output.token_log_probs.sum(1) - part["extra"]).reshape(-1, 2).T
        return -jax.nn.log_sigmoid(0.1 * (chosen - rejected)).sum(), len(chosen)

    @nnx.jit
    def step(model, optimizer, batch):
        reference = js.without_lora(model)(**batch).token_log_probs.sum(1)
        options = {"microbatches": 4, "rows_together": 2, "loss_fn": dpo, "wrt": nnx.LoRAParam}
        loss, grads = js.value_and_grad(model, batch | {"extra": reference}, **options)
        optimizer.update(model, grads)
        return loss, reference

    losses, references = zip(*(step(model, optimizer, text_batch()) for _ in range(5)), strict=True)
    assert losses[0] == pytest.approx(np.log(2), rel=1e-5)
    assert losses[-1] < losses[0] / 2
    assert (references[0] == references[-1]).all()


def test_added_tokens_survive_both_kinds_of_saving(tmp_path):
    def resized(mesh=None):
        model = tiny("Qwen2ForCausalLM", mesh)
        js.resize_token_embeddings(model, 130)
        return model

    old, model = js.state_dict(tiny("Qwen2ForCausalLM")), resized("tensor=2")
    assert shard_shapes(model.lm_head.embedding[...]) == {(128, 32)}
    js.save_pretrained(model, tmp_path / "whole")
    new = js.state_dict(js.from_pretrained(tmp_path / "whole"))
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        assert_close(new[name], np.vstack([old[name], *[old[name].mean(0)] * 29]), 1e-6)
    model.get_input_embeddings().embedding[...] *= 2
    with pytest.warns(UserWarning, match="lm_head was resized but is frozen"):
        with_lora(model, targets="v_proj", modules_to_save=["embed_tokens"])
    js.save_lora(model, tmp_path / "adapter")
    too_small, fitting = tiny("Qwen2ForCausalLM"), resized()
    with pytest.raises(ValueError, match=r"\(130, 32\).*resize_token_embeddings"):
        js.load_lora(too_small, tmp_path / "adapter")
    assert js.state_dict(too_small).keys() == old.keys()
    js.load_lora(fitting, tmp_path / "adapter")
    assert_close(js.state_dict(fitting), js.state_dict(model), 1e-7)


def test_whole_modules_survive_saving_twice(tmp_path):
    model = with_lora(tiny(config=DROPOUT), targets="c_fc", modules_to_save=["ln_1", "ln_f"])
    trained = js.state_dict(nnx.state(model, nnx.LoRAParam))
    assert len(trained) == 4 + 6
    nnx.update(model, jax.tree.map(lambda value: value + 1, nnx.state(model, nnx.LoRAParam)))
    expected = js.state_dict(model)
    for _ in range(2):
        js.save_lora(model, tmp_path)
        model = tiny(config=DROPOUT)
        js.load_lora(model, tmp_path)
    assert_close(js.state_dict(model), expected, 0)
    model.train()
    assert_close(*(logits(js.without_lora(model)) for _ in range(2)), 0)


def test_bad_targets_and_folders(tmp_path):
    model = tiny()
    for targets, message in (
        (["q_proj"], "'q_proj'. There are c_attn, c_fc, c_proj, lm_head"),
        (["h.2.attn.c_attn"], "No linear layer is called 'h.2"),
    ):
        with pytest.raises(ValueError, match=message):
            js.add_lora(model, rank=2, alpha=2, targets=targets, rngs=nnx.Rngs(0))
    js.save_lora(with_lora(model, targets="c_fc"), tmp_path)
    with pytest.raises(ValueError, match="has adapters already"):
        js.load_lora(model, tmp_path)
    with pytest.raises(ValueError, match="which Qwen2ForCausalLM does not have"):
        js.load_lora(tiny("Qwen2ForCausalLM"), tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"use_dora": True}))
    with pytest.raises(ValueError, match="use_dora"):
        js.load_lora(tiny(), tmp_path)


def test_adapters_stay_float32_over_a_narrow_base():
    model = tiny(param_dtype=jnp.bfloat16)
    js.add_lora(model, rank=2, alpha=2, targets="c_fc", rngs=nnx.Rngs(0))
    _, grads = nnx.eval_shape(
        lambda model: js.value_and_grad(
            model, IDS | {"labels": IDS["input_ids"]}, wrt=nnx.LoRAParam
        ),
        model,
    )
    assert {grad.dtype.name for grad in jax.tree.leaves(grads)} == {"float32"}
