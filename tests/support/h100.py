"""Compiling for H100s, and other GPUs, that are not there, and reading the compiled program."""

import jax
from flax import nnx

import jaxshard as js
from jaxshard.io.load import abstract_model
from jaxshard.planning.collectives import collectives as collectives_of
from jaxshard.planning.hardware import GPUS, absent_devices, lowered_for
from jaxshard.planning.program import Program
from jaxshard.planning.step import compile_quickly


def _card(name, capability, cores, shared_memory=101_376):
    facts = {"capability": capability, "cores": cores, "shared_memory": shared_memory}
    return GPUS["a100"]._replace(name=f"NVIDIA {name}", **facts)


CARDS = {
    "sm_80": GPUS["a100"],
    "sm_86": _card("A10", (8, 6), 72),
    "sm_89": _card("GeForce RTX 4090", (8, 9), 128),
    "sm_90": GPUS["h100"],
    "sm_100": _card("B200", (10, 0), 148, 232_448),
    "sm_120": _card("RTX PRO 6000", (12, 0), 188),
}


def mesh(card="sm_90", **sizes):
    return js.make_mesh(**sizes, devices=absent_devices(CARDS[card], 8))


def array(on, shape, dtype, *spec):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(on, jax.P(*spec)))


def compiled(function, *arguments, donate=()):
    with jax.default_matmul_precision(None):
        traced = jax.jit(function, donate_argnums=donate).trace(*arguments)
        lowered = lowered_for(jax.tree.leaves(arguments)[0].sharding.mesh.devices.flat[0], traced)
    return compile_quickly(lowered)


def model(config, on, **options):
    return abstract_model(config, mesh=on, **{"dtype": "bfloat16"} | options)


def gradient_step(model, rows, length, **options):
    ids = array(model.mesh, (rows, length), "int32", model.layout.axes("batch") or None)

    def step(model, ids):
        batch = {"input_ids": ids, "labels": ids}
        return js.value_and_grad(nnx.clone(model), batch, **options)

    return compiled(step, model, ids)


def attention_by_stage(implementation, length=260, masks=lambda q: {}, **sizes):
    """The gradient of causal attention, mapped over two stages as a layer stack maps it."""
    on = mesh(pipeline=2, **sizes)
    q = array(on, (2, 1, length, 2, 88), "bfloat16", "pipeline", None, "context", "tensor")

    def attend(q):
        options = {"causal": True, "implementation": implementation, "mesh": on}
        return js.flash_attention(q, q, q, **masks(q), **options)

    def loss(q):
        return jax.vmap(attend, spmd_axis_name="pipeline")(q).astype("f").sum()

    return jax.jit(jax.grad(loss), out_shardings=q.sharding).lower(q).compile()


def temporary_bytes(program):
    return program.memory_analysis().temp_size_in_bytes


def collectives(program):
    """One entry for each array that a collective returns."""
    return collectives_of(Program(program.as_text()))
