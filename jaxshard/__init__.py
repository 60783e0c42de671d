"""Flax NNX transformers for any `jax.sharding` mesh, with Hugging Face weights in and out."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxshard.core.garbage import collector_paused as _collector_paused

__version__ = "0.1.0"

if TYPE_CHECKING:
    from jaxshard._api import *  # noqa: F403
else:
    # Loaded late, so that the command line starts without JAX.
    def __getattr__(name: str) -> Any:
        with _collector_paused():
            api = importlib.import_module("jaxshard._api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module 'jaxshard' has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
