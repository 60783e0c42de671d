"""Products in 8-bit floats: their roundings, and what they work with."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.kernels.float8 import rounded
from jaxshard.kernels.ragged_dot.backends import RAGGED_DOT
from jaxshard.kernels.ragged_dot.float8 import FLOAT8_RAGGED_DOT
from jaxshard.layers.base import Normal
from jaxshard.layers.float8 import Placement, project_float8
from jaxshard.layers.linear import Projection
from jaxshard.planning.program import Program
from jaxshard.sharding.layout import Layout
from tests.support import (
    CONTEXT,
    EXPERTS,
    PIPELINED,
    SHARDED,
    UNEVEN,
    assert_close,
    config_for,
    h100,
    loss_and_grads,
    mesh_of,
    relative_error,
    text_batch,
    tiny,
    wide,
)
from tests.support.float8 import e4m3, expected_products, products

QWEN, MOE = "Qwen2ForCausalLM", "Qwen2MoeForCausalLM"
FLOAT8 = {"matmul_dtype": "float8"}


def operands(seed=0):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape, "f") for shape in ((4, 8, 24), (24, 12), (4, 8, 12))]


def test_rounding_is_that_of_e4m3_at_any_magnitude():
    random = np.random.default_rng(0)
    rows = random.standard_normal((300, 9), "f") * np.exp2(
        random.uniform(-90, 90, (300, 1)), dtype="f"
    )
    edges = np.float32([448, np.nextafter(np.float32(448), 500), 224, 511.9, 0])
    rows[:5] = edges[:, None] * np.linspace(-1, 0.7, 9, dtype="f")
    codes, exponents = jax.jit(lambda rows: rounded(rows, [1]))(rows)
    found = np.ldexp(np.asarray(codes).astype(np.float64), np.asarray(exponents))
    np.testing.assert_array_equal(found, e4m3(rows, 1))


@pytest.mark.parametrize("seed", range(4))
def test_all_three_products_round_their_operands(seed):
    x, kernel, dy = operands(seed)
    gains = np.exp2(np.random.default_rng(seed).uniform(-25, 25, 3), dtype="f")
    by_token = np.exp2(np.linspace(-20, 20, 8), dtype="f")[
        None, :, None
    ]  # far past one scale's range
    x, kernel, dy = x * gains[0] * by_token, kernel * gains[1], dy * gains[2] / by_token
    found, expected = products(x, kernel, dy), expected_products(x, kernel, dy)
    assert_close(found[0] / by_token, expected[0] / by_token, 1e-6)
    assert_close(found[1] * by_token, expected[1] * by_token, 1e-6)
    assert_close(found[2], expected[2], 1e-4)
    assert 0.02 < relative_error(found[2], np.einsum("bli,blo->io", x, dy)) < 0.06


def test_padding_sets_no_scale():
    x, kernel, dy = operands()
    dy[:, 5:] = 0
    wild = np.where(np.arange(8)[:, None] < 5, x, 1e30 * x)
    tame, found = products(x, kernel, dy), products(wild, kernel, dy)
    assert_close((found[0][:, :5], *found[1:]), (tame[0][:, :5], *tame[1:]), 0)


@pytest.mark.parametrize("zeros", [[0], [1], [2], [0, 1, 2]])
def test_zeros_give_no_nan(zeros):
    arrays = [array * (n not in zeros) for n, array in enumerate(operands())]
    assert_close(products(*arrays), expected_products(*arrays), 1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_overflow_is_not_hidden(bad):
    x, kernel, dy = operands()
    x[1, 2, 3] = bad
    finite = np.isfinite(products(x, kernel, dy)[0])
    assert not finite[1, 2].any() and finite.sum() == finite.size - 12


@pytest.mark.parametrize("kind", [js.layers.ColumnParallelLinear, js.layers.RowParallelLinear])
@pytest.mark.parametrize(
    ("mesh", "split"), [(SHARDED, False), wide(SHARDED, True), wide(CONTEXT, False)]
)
def test_a_layer_rounds_alike_on_any_mesh(kind, mesh, split):
    x, _, dy = operands()
    layout = Layout.of(mesh_of(mesh), sequence_parallel=split)
    layer = kind(24, 12, use_bias=False, mesh=layout, rngs=nnx.Rngs(0))
    layer.matmul_dtype = "float8"

    @jax.jit
    def run(layer, x):
        y, pull_back = jax.vjp(lambda layer, x: layer(x), layer, x)
        of_layer, dx = pull_back(dy)
        return y, dx, of_layer.kernel[...]

    assert_close(run(layer, x), expected_products(x, layer.kernel[...], dy), 1e-4)


@pytest.mark.parametrize("backend", [None, wide("narrow"), wide("widened")])
def test_experts_round_like_linear_layers(backend, monkeypatch):
    if backend:
        narrow = FLOAT8_RAGGED_DOT["triton"] if backend == "narrow" else None
        monkeypatch.setattr(RAGGED_DOT, "choose", lambda *_: RAGGED_DOT["triton"])
        monkeypatch.setattr(FLOAT8_RAGGED_DOT, "choose", lambda *_: narrow)
    x, init = operands()[0], Normal(0.3)
    experts = js.layers.MixtureOfExperts(
        24, 16, num_experts=3, top_k=2, kernel_init=init, rngs=nnx.Rngs(0)
    )
    experts.experts_in.matmul_dtype = experts.experts_out.matmul_dtype = "float8"

    def one_by_one(experts, x):
        shares = jax.nn.softmax(experts.router(x))
        shares, y = jnp.where(shares > shares.min(-1, keepdims=True), shares, 0), 0
        for n in range(3):
            first, second = experts.experts_in.kernel[n], experts.experts_out.kernel[n]
            gate, up = jnp.split(project_float8(x, first, Placement(Layout())), 2, -1)
            inner = jax.nn.silu(gate) * up * shares[..., n, None]
            y += project_float8(inner, second, Placement(Layout()))
        return y

    def gradients(call):
        return jax.jit(jax.grad(lambda *args: jnp.vdot(call(*args), x[::-1]), (0, 1)))(experts, x)

    # An 8-bit kernel returns bfloat16, which tips one in sixteen of the next roundings.
    found = gradients(lambda experts, x: experts(x).hidden)
    assert_close(found, gradients(one_by_one), 0.03 if backend == "narrow" else 2e-3)


def flat(grads):
    return np.concatenate([np.ravel(grads[name]) for name in sorted(grads)])


@pytest.mark.parametrize(
    ("architecture", "mesh", "options", "step"),
    [
        (QWEN, PIPELINED, {}, {"microbatches": 2}),
        wide(QWEN, SHARDED, {"sequence_parallel": True, "remat": True}, {}),
        wide(QWEN, SHARDED, {"scan_layers": True}, {"microbatches": 2}),
        wide(QWEN, SHARDED, {}, {"microbatches": 2, "gather_once": False}),
        wide(QWEN, "pipeline=2,fsdp=2", {}, {"microbatches": 2, "schedule": "gpipe"}),
        wide(QWEN, CONTEXT, {"remat": "mlp"}, {}),
        wide(QWEN, UNEVEN, {}, {}),
        wide(QWEN, None, {"remat": "offload"}, {}),
        wide("GPT2LMHeadModel", SHARDED, {}, {}),
        wide("Qwen3_5ForCausalLM", SHARDED, {}, {}),
        wide(MOE, EXPERTS, {"remat": True}, {}),
        wide(MOE, "data=2,pipeline=2", {}, {"microbatches": 2}),
        wide("GptOssForCausalLM", "fsdp=2", {}, {}),
    ],
)
def test_a_step_is_the_same_on_any_mesh(architecture, mesh, options, step):
    """The order of a sum can tip a rounding, so meshes agree less well than in float32."""
    loss, grads = loss_and_grads(
        tiny(architecture, mesh, **FLOAT8, **options), text_batch(), **step
    )
    rounded_loss, rounded_grads = loss_and_grads(tiny(architecture, **FLOAT8), text_batch())
    exact = flat(loss_and_grads(tiny(architecture), text_batch())[1])
    rounding = relative_error(flat(rounded_grads), exact)
    assert rounding > 0.03
    assert relative_error(flat(grads), flat(rounded_grads)) < rounding / 5
    assert loss == pytest.approx(rounded_loss, rel=1e-3)


@pytest.mark.parametrize(
    ("architecture", "options", "lora"),
    [
        (QWEN, {}, {}),
        wide(QWEN, {"mesh": SHARDED}, {"use_dora": True}),
        wide(QWEN, {"quantize": "nf4"}, {}),
        wide(MOE, {}, {"targets": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_adapters_train_beside_it(architecture, options, lora):
    model = tiny(architecture, **options)
    js.add_lora(model, rank=2, alpha=4, rngs=nnx.Rngs(0), **lora)
    exact = flat(loss_and_grads(model, text_batch())[1])
    js.set_matmul_dtype(model, "float8")
    assert 0.02 < relative_error(flat(loss_and_grads(model, text_batch())[1]), exact) < 0.4


def test_a_run_switches_between_steps_and_stores_the_same(tmp_path):
    model, batch = tiny(QWEN), text_batch()
    optimizer = nnx.Optimizer(model, optax.sgd(0.0), wrt=nnx.Param)

    @js.jit
    def step(model, optimizer):
        loss, grads = js.value_and_grad(model, batch)
        optimizer.update(model, grads)
        return loss

    before = float(step(model, optimizer))
    js.set_matmul_dtype(model, "float8")
    in_float8 = float(step(model, optimizer))
    js.save_pretrained(model, tmp_path)
    assert_close(js.state_dict(js.from_pretrained(tmp_path)), js.state_dict(tiny(QWEN)), 0)
    assert js.from_pretrained(tmp_path, **FLOAT8)(**batch).loss == pytest.approx(in_float8, 1e-5)
    js.set_matmul_dtype(model, None)
    assert float(step(model, optimizer)) == before != in_float8


class Normed(js.layers.ColumnParallelLinear):
    def __call__(self, x):
        layer = nnx.clone(self)
        layer.kernel[...] *= 4 / jnp.linalg.norm(self.kernel[...], axis=0, keepdims=True)
        return js.layers.ColumnParallelLinear.__call__(layer, x)


def test_a_layer_that_changes_its_kernel_rounds_the_changed_one():
    model = tiny(QWEN, config={"num_hidden_layers": 1}, dtype="mixed")
    model.get_stack()[0].mlp.up = Normed(32, 48, use_bias=False, **model.options(nnx.Rngs(0)))
    js.set_matmul_dtype(model, "float8")
    once, in_two = (loss_and_grads(model, text_batch(), microbatches=n) for n in (1, 2))
    assert_close((in_two[0], flat(in_two[1])), (once[0], flat(once[1])), 1e-3)


@pytest.mark.parametrize("again", range(3))
def test_second_derivatives_are_refused(again):
    def penalty(x, kernel, dy):
        pull_back = jax.vjp(lambda x, w: project_float8(x, w, Placement(Layout())), x, kernel)[1]
        return sum(jnp.square(gradient).sum() for gradient in pull_back(dy))

    with pytest.raises(NotImplementedError, match="no second derivatives"):
        jax.eval_shape(jax.grad(jax.jit(penalty), again), *operands())


def test_switching_back_restores_the_pytree():
    model = tiny(QWEN)
    before = jax.tree.structure(model)
    js.set_matmul_dtype(model, "float8")
    js.set_matmul_dtype(model, None)
    assert jax.tree.structure(model) == before


def test_gates_and_the_head_keep_their_types():
    model = tiny("Qwen3_5MoeForCausalLM", **FLOAT8)
    layers = [
        (path, part) for path, part in nnx.iter_modules(model) if isinstance(part, Projection)
    ]
    kept = {path[-1] for path, layer in layers if layer.matmul_dtype is None}
    assert kept == {"router", "shared_gate", "beta", "step"}
    assert model.get_output_embeddings().matmul_dtype is None


@pytest.mark.wide
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_generation_follows_the_rounded_model(options):
    model, prompts = tiny(QWEN, **FLOAT8), text_batch(3, 5)["input_ids"]
    ids = js.generate(model, prompts, max_new_tokens=4, eos_token_id=[], **options)
    alone = js.generate(model, prompts[1:2], max_new_tokens=4, eos_token_id=[], **options)
    np.testing.assert_array_equal(ids[1:2], alone)
    if not options:
        np.testing.assert_array_equal(model(ids).logits[:, 4:-1].argmax(-1), ids[:, 5:])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"matmul_dtype": "int8"}, 'choose "float8"'), (FLOAT8 | {"dtype": "float16"}, "overflow")],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        js.from_config(config_for(QWEN), rngs=nnx.Rngs(0), **options)


@pytest.mark.h100
def test_a_gpu_without_it_is_refused_by_name():
    with pytest.raises(ValueError, match="does not run on this NVIDIA A100"):
        h100.model(config_for(QWEN), h100.mesh("sm_80", data=8), **FLOAT8)
    with pytest.raises(ValueError, match="does not run on this NVIDIA A100"):
        js.plan(config_for(QWEN), gpu="a100", **FLOAT8)


SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 384}
SIZES |= {"max_position_embeddings": 256}


def operand_types(program, scope):
    """The types of the two matrices in each product under a named scope."""
    found = []
    for instruction, around, *_ in program.executed:
        fused = program.fused(instruction)
        for op, where in [(op, fused) for op in fused.values()] or [(instruction, around)]:
            multiplies = op.opcode == "dot" or re.search("cublas|_grouped_", op.attributes[:4000])
            if (
                multiplies
                and op.opcode in ("dot", "custom-call")
                and re.search(scope, op.attributes)
            ):
                found.append({where[name].results[0].dtype for name in op.operands[:2]})
    return found


@pytest.mark.h100
@pytest.mark.each_jax
@pytest.mark.parametrize(
    ("sizes", "options", "step"),
    [
        ({"fsdp": 8}, {}, {}),
        wide({"data": 2, "fsdp": 2, "tensor": 2}, {"sequence_parallel": True}, {}),
        wide({"fsdp": 4, "context": 2}, {"remat": True}, {}),
        wide({"fsdp": 8}, {"scan_layers": True}, {"microbatches": 2}),
        wide({"data": 4, "pipeline": 2}, {}, {"microbatches": 2}),
    ],
)
@pytest.mark.parametrize("triton", [False, wide(True)])
def test_every_product_of_a_layer_compiles_to_8_bits(sizes, options, step, triton, monkeypatch):
    if triton:  # XLA's default, under which it widens some forms of an 8-bit product
        monkeypatch.setattr(h100, "compile_quickly", lambda lowered: lowered.compile())
    config = config_for(QWEN, **SIZES | {"num_hidden_layers": sizes.get("pipeline", 1)})
    model = h100.model(config, h100.mesh(**sizes), **FLOAT8, **options)
    compiled = h100.gradient_step(model, 16, 256, **step)
    types = operand_types(Program(compiled.as_text()), r"\b(attention|mlp)\b")
    assert len(types) >= 15 and all(pair == {"f8e4m3fn"} for pair in types), types
    if list(sizes) == ["fsdp"]:
        weights = [c for c in h100.collectives(compiled) if c.kind == "all-gather"]
        assert {c.dtype for c in weights if 512 in c.shape} == {"f8e4m3fn"}


@pytest.mark.h100
@pytest.mark.each_jax
def test_experts_compile_to_8_bits():
    config = config_for("Qwen3MoeForCausalLM", **SIZES, moe_intermediate_size=176, num_experts=4)
    model = h100.model(config, h100.mesh("sm_89", fsdp=4, expert=2), **FLOAT8)
    compiled = h100.gradient_step(model, 8, 256)
    types = operand_types(Program(compiled.as_text()), "_grouped_")
    assert len(types) >= 6 and all(pair == {"f8e4m3fn"} for pair in types), types
    gathers = [c for c in h100.collectives(compiled) if c.kind == "all-gather"]
    assert {c.dtype for c in gathers if {176, 352} & set(c.shape)} == {"f8e4m3fn"}
