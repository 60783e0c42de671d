"""What the backward pass recomputes."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxshard.capturing import is_captured

Policy = Callable[..., bool]
Remat = bool | str | Policy | None

# The layers give these names to their results, with `jax.ad_checkpoint.checkpoint_name`.
_ATTENTION, _MLP = ("qkv", "attention", "attention_output"), ("mlp_hidden", "mlp_output")
_KEPT = {
    "block": ("attention",),
    "attention": ("attention_output", *_MLP),
    "mlp": _ATTENTION,
    "selective": (*_ATTENTION, *_MLP),
}


@functools.cache
def _keeping(names: tuple[str, ...]) -> Policy:
    named = jax.checkpoint_policies.save_only_these_names(*names)

    def policy(primitive: Any, *arrays: Any, **settings: Any) -> bool:
        # We cannot name its results.
        is_cudnn = primitive.name.startswith("dot_product_attention_fwd")
        return (is_cudnn and "attention" in names) or named(primitive, *arrays, **settings)

    return policy


_POLICIES = {name: _keeping((*kept, "routing")) for name, kept in _KEPT.items()}


def policy_of(remat: Remat) -> Policy | None:
    """None if layers are not recomputed."""
    if callable(remat):
        return remat
    if remat not in (None, False, True, *_POLICIES):
        raise ValueError(
            f"remat={remat!r}: choose False, True, a jax.checkpoint policy, 'block', 'selective', "
            "'attention' or 'mlp'."
        )
    return _POLICIES.get("block" if remat is True else str(remat))


def recomputed(
    function: Callable[..., Any], surely: bool = False, keeping: str | None = None, of: Any = None
) -> Callable[..., Any]:
    """Keeps only a function's arguments for the backward pass, and results named `keeping`.

    The compiler may keep a result all the same, unless `surely` puts a barrier in its way.
    `of` is the module that the function takes, if any: a capture must see its calls.
    """
    policy = None if keeping is None else _keeping((keeping,))
    return (
        function if is_captured(of) else jax.checkpoint(function, prevent_cse=surely, policy=policy)
    )
