"""Compiling for H100s that are not there, and reading the compiled program."""

import jax
from flax import nnx

import jaxshard as js
from jaxshard.planning.collectives import collectives as collectives_of
from jaxshard.planning.hardware import absent_devices
from jaxshard.planning.program import Program
from jaxshard.planning.step import compile_quickly
from jaxshard.weights.load import abstract_model


def mesh(**sizes):
    return js.make_mesh(**sizes, devices=absent_devices("h100", 8))


def array(on, shape, dtype, *spec):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(on, jax.P(*spec)))


def compiled(function, *arguments, donate=()):
    with jax.default_matmul_precision(None):
        lowered = jax.jit(function, donate_argnums=donate).lower(*arguments)
    return compile_quickly(lowered)


def model(config, on, **options):
    return abstract_model(config, mesh=on, **{"dtype": "bfloat16"} | options)


def gradient_step(model, rows, length, **options):
    ids = array(model.mesh, (rows, length), "int32", model.layout.axes("batch") or None)

    def step(model, ids):
        batch = {"input_ids": ids, "labels": ids}
        return js.value_and_grad(nnx.clone(model), batch, **options)

    return compiled(step, model, ids)


def attention_by_stage(implementation, masked=False, **sizes):
    """The gradient of causal attention, mapped over two stages as a layer stack maps it."""
    on = mesh(pipeline=2, **sizes)
    q = array(
        on, (2, 1, 260 - masked * 3, 2, 88), "bfloat16", "pipeline", None, "context", "tensor"
    )

    def attend(q):
        options = {"causal": True, "implementation": implementation, "mesh": on}
        return js.flash_attention(q, q, q, window=99 if masked else None, **options)

    def loss(q):
        return jax.vmap(attend, spmd_axis_name="pipeline")(q).astype("f").sum()

    return jax.jit(jax.grad(loss), out_shardings=q.sharding).lower(q).compile()


def temporary_bytes(program):
    return program.memory_analysis().temp_size_in_bytes


def collectives(program):
    """One entry for each array that a collective returns."""
    return collectives_of(Program(program.as_text()))
