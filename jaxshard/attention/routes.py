"""Running a call on the back end that was chosen for it."""

import importlib
from typing import Any

import jax

from jaxshard.annotations import Heads
from jaxshard.attention import cudnn, sharded
from jaxshard.attention.masks import Masks, Settings
from jaxshard.parallel.layout import Layout


def module(name: str) -> Any:
    # Imported late: no JAX that we support has what every back end needs.
    return importlib.import_module(f"jaxshard.attention.{name}")


def attend(
    name: str,
    q: Heads,
    k: Heads,
    v: Heads,
    masks: Masks,
    settings: Settings,
    layout: Layout,
    causal: bool,
) -> jax.Array:
    if name == "cudnn":
        return sharded.attend_whole_rows(q, k, v, masks, settings, cudnn.attend, layout)
    return sharded.attend(q, k, v, masks, settings, module(name), layout, causal)
