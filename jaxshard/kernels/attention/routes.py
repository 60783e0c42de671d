"""Running a call on the back end that was chosen for it."""

import importlib
from typing import Any

import jax

from jaxshard.core.annotations import Heads
from jaxshard.kernels.attention import cudnn, sharded
from jaxshard.kernels.attention.masks import Masks, Settings
from jaxshard.sharding.layout import Layout


def module(name: str) -> Any:
    # Imported late: no JAX that we support has what every back end needs.
    return importlib.import_module(f"jaxshard.kernels.attention.{name}")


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
