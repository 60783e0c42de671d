"""Running a call on the back end that was chosen for it."""

import functools
import importlib
from typing import Any, NamedTuple

import jax

from jaxshard.annotations import Heads
from jaxshard.attention import cudnn, sharded
from jaxshard.attention.masks import Masks, Settings
from jaxshard.parallel.layout import Layout


class Route(NamedTuple):
    """`second` takes the key masks that turn out, at run time, to be beyond cuDNN."""

    first: str
    second: str = "blockwise"


def module(name: str) -> Any:
    # Imported late: no JAX that we support has what every back end needs.
    return importlib.import_module(f"jaxshard.attention.{name}")


def attend(
    route: Route,
    q: Heads,
    k: Heads,
    v: Heads,
    masks: Masks,
    settings: Settings,
    layout: Layout,
    causal: bool,
) -> jax.Array:
    if route.first != "cudnn":
        return sharded.attend(q, k, v, masks, settings, module(route.first), layout, causal)

    def second(q: Heads, k: Heads, v: Heads, masks: Masks) -> jax.Array:
        return attend(Route(route.second), q, k, v, masks, settings, Layout(), causal)

    function = functools.partial(cudnn.attend, second=second)
    return sharded.attend_whole_rows(q, k, v, masks, settings, function, layout)
