"""Compiles the three kernels of a ragged dot's back end for an absent GPU."""

import functools

import jax

from jaxshard.kernels.ragged_dot import backends
from jaxshard.kernels.ragged_dot.self_test import products
from jaxshard.kernels.ragged_dot.tiles import Tiles
from tests.support import h100


def compiled_products(name, gpu, rows, inputs, outputs, dtype="bfloat16", tiles=40):
    device = h100.mesh(gpu).devices.flat[0]
    backend, height = backends.build(name, device, rows)
    array = functools.partial(h100.array, jax.sharding.Mesh([device], "data"))
    return h100.compiled(
        functools.partial(products, backend),
        array((tiles * height, inputs), dtype),
        array((tiles * height, outputs), dtype),
        array((16, inputs, outputs), dtype),
        Tiles(array((tiles,), "int32"), array((), "int32")),
    )
