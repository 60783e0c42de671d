"""Each layer has arrays of its own, however the stack runs."""

import collections
import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxshard as js
from tests.support import (
    DROPOUT,
    PIPELINED,
    assert_close,
    bytes_by_device,
    config_for,
    loss_and_grads,
    mesh_of,
    shard_shapes,
    text_batch,
    tiny,
    wide,
)

DEEP, BATCH = {"n_layer": 4}, text_batch(4, 6)


@pytest.mark.parametrize(
    "transform",
    [
        optax.contrib.muon(0.1, consistent_rms=0.2),
        wide(optax.adafactor(0.1, min_dim_size_to_factor=8)),
        wide(optax.lamb(0.1)),
    ],
    ids=["muon", "adafactor", "lamb"],
)
def test_an_optimizer_does_what_it_would_on_the_checkpoint_s_tensors(transform):
    model = tiny(mesh=PIPELINED, config={"n_layer": 1})
    grads = nnx.state(tiny(mesh=PIPELINED, config={"n_layer": 1}), nnx.Param)
    random, before = np.random.default_rng(0), js.state_dict(model)
    drawn = {name: random.normal(size=value.shape).astype("f") for name, value in before.items()}
    js.load_state_dict(grads, drawn)
    expected = jax.jit(transform.update)(drawn, transform.init(before), before)[0]
    optimizer = nnx.Optimizer(model, transform, wrt=nnx.Param)
    nnx.jit(lambda optimizer, model, grads: optimizer.update(model, grads))(optimizer, model, grads)
    found = {name: value - before[name] for name, value in js.state_dict(model).items()}
    names = [name for name in found if ".h." in name]
    assert_close([found[name] for name in names], [expected[name] for name in names], 1e-3)


def adapted(mesh=None, **options):
    """Adapters on two layers, one module of a third trained whole, and a fourth replaced."""
    model = tiny(mesh=mesh, config=DEEP, **options)
    narrow = js.GPTBlock(32, 2, intermediate_size=8, mesh=model.layout, rngs=nnx.Rngs(1))
    model.get_stack()[3] = narrow
    chosen = {"targets": r".*h\.[12]\.attn\.c_attn", "modules_to_save": ["h.0.mlp"]}
    js.add_lora(model, rank=2, alpha=2, rngs=nnx.Rngs(0), **chosen)
    up = np.linspace(-1, 1, 192, dtype="f").reshape(96, 2)
    ups = {f"transformer.h.{k}.attn.c_attn.lora_B.weight": k * up for k in (1, 2)}
    js.load_state_dict(model, ups, strict=False)
    return model


@functools.cache
def unrolled():
    return loss_and_grads(adapted(), BATCH, wrt=nnx.LoRAParam)


@pytest.mark.parametrize(
    ("mesh", "loading", "options"),
    [
        (None, {"scan_layers": True, "remat": True}, {}),
        wide("fsdp=2", {"scan_layers": True, "remat": True}, {}),
        wide(PIPELINED, {}, {"microbatches": 2}),
        wide("pipeline=2", {"scan_layers": True}, {"microbatches": 2, "schedule": "gpipe"}),
    ],
)
def test_layers_that_differ(mesh, loading, options):
    found = loss_and_grads(adapted(mesh, **loading), BATCH, wrt=nnx.LoRAParam, **options)
    assert {name.split(".")[2] for name in found[1]} == {"0", "1", "2"} and len(found[1]) == 8
    assert_close(found, unrolled())


def test_an_adapter_for_some_layers_is_saved_and_loaded_as_such(tmp_path):
    js.save_lora(model := adapted(), tmp_path, base=False)
    other = tiny(config=DEEP)
    js.load_lora(other, tmp_path)
    assert_close(*(js.state_dict(nnx.state(m, nnx.LoRAParam)) for m in (other, model)), 0)


@pytest.mark.wide
def test_freezing_some_layers_of_a_scanned_pipeline():
    model, wrt = tiny(mesh="data=2,pipeline=2", config=DEEP, scan_layers=True), js.select("*.h.2.*")
    loss, grads = loss_and_grads(model, BATCH, wrt=wrt, microbatches=2)
    whole = loss_and_grads(tiny(config=DEEP), BATCH)
    assert_close((loss, grads), (whole[0], {n: g for n, g in whole[1].items() if ".h.2." in n}))


@pytest.mark.parametrize("mesh", [None, wide(PIPELINED)])
def test_layers_are_read_swapped_and_edited(mesh, tmp_path):
    model = tiny(mesh=mesh)
    before, stack = js.state_dict(model), model.get_stack()
    assert (stack[-1].mlp.up.kernel[...] == before["transformer.h.1.mlp.c_fc.weight"]).all()
    hidden = np.random.default_rng(0).normal(size=(2, 3, 32)).astype("f")
    expected = nnx.jit(lambda stack: stack[0](stack[1](hidden)))(stack)
    stack[0], stack[1] = stack[1], stack[0]
    assert_close(stack(hidden), expected)
    stack[1].mlp = js.layers.MLP(32, 128, activation="gelu_new", **model.options(nnx.Rngs(3)))
    js.save_pretrained(model, tmp_path)
    after = js.state_dict(loaded := js.from_pretrained(tmp_path))
    name = "transformer.h.{}.attn.c_attn.weight"
    assert (after[name.format(0)] == before[name.format(1)]).all()
    assert_close(loaded.get_stack()(hidden), stack(hidden))
    with pytest.raises(ValueError, match="mesh=stack.layout"):
        stack[0] = js.GPTBlock(32, 4, mesh=mesh_of("tensor=2"), rngs=nnx.Rngs(0))


@pytest.mark.wide
def test_one_layer_in_two_places_gets_both_gradients(tmp_path):
    def shared(mesh):
        model = tiny(mesh=mesh)
        model.get_stack()[1] = model.get_stack()[0]
        return model

    loss, grads = nnx.jit(nnx.value_and_grad(lambda model: model(**BATCH).loss))(shared(None))
    found = loss_and_grads(shared("pipeline=2"), BATCH, microbatches=2)
    assert_close(found, (float(loss), js.state_dict(grads)))
    with pytest.raises(ValueError, match="one weight in two places"):
        js.save_pretrained(shared(None), tmp_path)


def test_a_cloned_layer_has_buffers_and_masks_of_its_own():
    model = tiny(config=DROPOUT)
    stack = model.get_stack()
    stack[1] = nnx.clone(stack[0])
    model = jax.jit(lambda model: model, donate_argnums=0)(model)
    model.train()
    first, second = (layer.mlp_dropout(np.ones((2, 3, 32))) for layer in model.get_stack())
    assert (first != second).any()


def test_a_part_that_is_wrapped_keeps_its_names():
    model = tiny()
    before, layer = js.state_dict(model), model.get_stack()[1]
    layer.mlp = nnx.Sequential(layer.mlp, jax.nn.tanh)
    assert_close(js.state_dict(model), before, 0)


class Gate(nnx.Variable):
    pass


class Normalised(nnx.Module):
    """It changes a kernel before use, divides by its norm, and trains what is no `nnx.Param`."""

    def __init__(self, mesh, rngs):
        self.linear = js.layers.Linear(4, 4, dtype="bfloat16", mesh=mesh, rngs=rngs)
        self.gate = Gate(jax.numpy.ones(()))

    def __call__(self, x, **_):
        linear = nnx.clone(self.linear)
        linear.kernel[...] /= jax.numpy.linalg.norm(linear.kernel[...])
        return x + self.gate[...] * linear(x)


Inputs = collections.namedtuple("Inputs", ["x", "wanted"])


class Own(js.models.SingleStack):
    def __init__(self, mesh):
        js.layers.Layer.__init__(self, mesh=mesh, rngs=(rngs := nnx.Rngs(0)))
        self.stack = js.layers.LayerStack(
            functools.partial(Normalised, mesh), 3, mesh=mesh, rngs=rngs
        )

    def prepare(self, x):
        return Inputs(x, js.models.base.Wanted())

    def embed(self, inputs):
        return inputs.x

    def get_stack(self):
        return self.stack

    def head(self, hidden, *_):
        return hidden


@pytest.mark.parametrize(
    ("mesh", "schedule"), [(None, "1f1b"), (PIPELINED, "1f1b"), wide(PIPELINED, "gpipe")]
)
def test_a_layer_may_do_as_it_likes_with_its_variables(mesh, schedule):
    batch = {"x": np.random.default_rng(0).normal(size=(4, 3, 4)).astype("f")}
    options = {"wrt": (nnx.Param, Gate), "loss_fn": lambda out, _: ((out**2).sum(), out.size)}
    found = js.value_and_grad(
        Own(mesh_of(mesh)), batch, microbatches=2, schedule=schedule, **options
    )
    expected = js.value_and_grad(Own(None), batch, **options)
    assert_close(*map(jax.tree.leaves, (found, expected)), 0.03)  # in bfloat16


def test_forward_mode_through_a_16_bit_pipeline():
    def tangent(mesh):
        def layer(rngs):
            return js.layers.Linear(4, 4, dtype="bfloat16", mesh=mesh, rngs=rngs)

        stack = js.layers.LayerStack(layer, 2, mesh=mesh, rngs=nnx.Rngs(0))
        return jax.jvp(lambda stack: stack(np.ones((2, 1, 4), "f")), (stack,), (stack,))[1]

    assert_close(tangent(mesh_of(PIPELINED)), tangent(None), 0.03)


@pytest.mark.wide
def test_stages_that_divide_no_width_still_share_the_weights():
    sizes = {"n_embd": 256, "n_inner": 256, "n_layer": 3, "initializer_range": 0.05}
    config = config_for("GPT2LMHeadModel", **sizes)
    model, alone = (
        js.from_config(config, mesh=m, rngs=nnx.Rngs(0)) for m in (mesh_of("pipeline=3"), None)
    )
    assert shard_shapes(model.get_stack()[0].mlp.up.kernel[...]) == {(86, 256)}
    whole = sum(bytes_by_device(alone.get_stack()).values())
    assert max(bytes_by_device(model.get_stack()).values()) < 0.34 * whole
    assert_close(loss_and_grads(model, BATCH, microbatches=2), loss_and_grads(alone, BATCH))
    ids = BATCH["input_ids"]
    assert_close(model(ids, cache=model.init_cache(4, 6)).logits, alone(ids).logits)


def test_a_layer_is_traced_once_and_a_scan_s_program_is_flat():
    traces = []

    class Watched(js.layers.MLP):
        def __call__(self, x):
            traces.append(1)
            return super().__call__(x)

    def equations(depth, scan_layers):
        build = lambda rngs: Watched(4, 4, rngs=rngs)  # noqa: E731
        stack = js.layers.LayerStack(build, depth, scan_layers=scan_layers, rngs=nnx.Rngs(0))
        gradient = jax.jit(jax.grad(lambda stack: stack(np.ones((1, 2, 4), "f")).sum()))
        return gradient.lower(stack).compile().as_text().count(" dot(")

    assert equations(6, False) > equations(3, False) and len(traces) == 1
    assert equations(6, True) == equations(3, True)


@pytest.mark.wide
def test_a_stack_of_several_builders_generates():
    class Alternating(js.Qwen2Model):
        def __init__(self, config, **options):
            super().__init__(config, **options)

            def layer(kv_heads, rngs):
                sizes = {"intermediate_size": 8, "num_kv_heads": kv_heads}
                init = jax.nn.initializers.normal(0.3)
                return js.Qwen2DecoderLayer(32, 4, kernel_init=init, **sizes, **self.options(rngs))

            builders = [functools.partial(layer, heads) for heads in (1, 4)]
            self.stack = js.layers.LayerStack(builders, 2, mesh=self.layout, rngs=options["rngs"])

    class Model(js.models.CausalLM, base=Alternating):
        pass

    model = tiny("Qwen2ForCausalLM", PIPELINED, cls=Model)
    found = js.generate(model, [[5, 9]], max_new_tokens=4, eos_token_id=None)
    assert (model(found[:, :-1]).logits.argmax(-1)[:, 1:] == found[:, 2:]).all()


def test_a_head_cannot_read_the_layers_under_1f1b():
    class Peeking(js.GPT2LMHeadModel):
        def finish(self, hidden):
            return self.get_stack()[0].mlp_norm(hidden)

    with pytest.raises(ValueError, match="schedule='gpipe'"):
        js.value_and_grad(tiny(mesh=PIPELINED, cls=Peeking), BATCH, microbatches=2)
