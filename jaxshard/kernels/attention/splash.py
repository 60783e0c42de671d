"""JAX's splash attention, for TPUs, as a tiled back end.

Its public function takes a mask that is either known at trace time or dense, and differentiates
only its own softmax. Padding, packing, caches and the ring need more than that, so this calls its
three kernels directly, with tables of live blocks that are computed from `Masks` in the step.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel import (
    DEFAULT_MASK_VALUE,
    BlockSizes,
    QKVLayout,
    SegmentIds,
    _splash_attention_bwd_dkv,
    _splash_attention_bwd_dq,
    _splash_attention_forward,
)
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jaxtyping import Array, Bool, Int, PyTree

from jaxshard.core.annotations import Heads
from jaxshard.core.padding import pad_axis, round_up
from jaxshard.core.soft_cap import SoftCap
from jaxshard.kernels import tpu
from jaxshard.kernels.attention import sharded
from jaxshard.kernels.attention.masks import HIDDEN, KEY_MASKS, Masks, pad_masks
from jaxshard.kernels.attention.ring import Passes
from jaxshard.kernels.attention.spec import AttentionSpec, Settings
from jaxshard.kernels.attention.tiles import (
    LOWEST,
    Cotangent,
    Gradients,
    Softmax,
    live_range,
    live_tiles,
    merge,
    unpad,
)
from jaxshard.kernels.pallas import present
from jaxshard.kernels.requirements import Target

T = TypeVar("T")
MaskFunction = Callable[[jax.Array, jax.Array], jax.Array]

_BLOCK = 512  # the most queries, and keys, in a block
_HEAD_MULTIPLE = 64
# The kernels' mask function gets one int32 for each query, and a window has two ends.
_END_BITS = 15
_WINDOWED_KEYS = 2**_END_BITS  # in one launch
_NO_SEGMENT = -(2**31)  # of a key that no query sees
_NO_MASKS = MaskInfo(None, None, None, None, None)
_LAYOUTS = dict.fromkeys(("q_layout", "k_layout", "v_layout"), QKVLayout.HEAD_DIM_MINOR)


def unsupported(_: Target, spec: AttentionSpec) -> str | None:
    if spec.has_bias:
        return "it takes no bias"
    if spec.dropout:
        return "it has no dropout"
    if spec.score_transform is not None and type(spec.score_transform) is not SoftCap:
        return "it applies no score_transform but a SoftCap"
    return spec.head_dim_above(256)


def _before(stop: jax.Array, key: jax.Array) -> jax.Array:
    return key < stop


def _between(ends: jax.Array, key: jax.Array) -> jax.Array:
    return (key >= (ends & (2**_END_BITS - 1))) & (key < (ends >> _END_BITS))


def _ends(masks: Masks, keys: int) -> tuple[MaskFunction, jax.Array]:
    """Returns a number for each query, and the function of it that says which places it sees.

    The indices of the keys that are not hidden rise, so those places are one run.
    """
    if masks.last_key is None:
        return _before, jnp.int32(keys)
    rising = lax.cummax(present(masks.key_index), 3)
    stop = (rising <= masks.last_key).sum(3, keepdims=True, dtype=jnp.int32)
    if masks.first_key is None:
        return _before, stop
    start = (rising < masks.first_key).sum(3, keepdims=True, dtype=jnp.int32)
    return _between, jnp.where(start < stop, (stop << _END_BITS) | start, 0)


def _heads_first(array: Heads, length: int) -> jax.Array:
    depth = round_up(array.shape[3], _HEAD_MULTIPLE)
    return pad_axis(pad_axis(array, 1, length), 3, depth).swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class _Launch:
    """A call's arrays and masks, padded to whole blocks and in the form that the kernels take."""

    settings: Settings
    sides: tuple[int, int]  # of a block
    live: Bool[Array, "query_blocks key_blocks"]  # in any row
    sees: MaskFunction
    ends: Int[Array, "batch queries"]
    by_row: dict[str, PyTree]  # the arguments that all three kernels share

    @classmethod
    def of(cls, q: Heads, k: Heads, v: Heads, masks: Masks, settings: Settings) -> "_Launch":
        batch, lengths = len(q), (q.shape[1], k.shape[1])
        height, width = (tpu.block_side(length, _BLOCK) for length in lengths)
        queries, keys = round_up(lengths[0], height), round_up(lengths[1], width)
        masks = pad_masks(masks, lengths, (queries, keys))
        live = live_tiles(masks, batch, (queries // height, keys // width)).any(0)
        sees, ends = _ends(masks, keys)

        def flat(mask: jax.Array | None, *shape: int) -> jax.Array:
            mask = jnp.int32(0) if mask is None else mask
            return jnp.broadcast_to(mask, (batch, 1, *shape)).reshape(batch, -1)

        is_hidden = flat(masks.key_index, 1, keys) <= HIDDEN
        key_ids = jnp.where(is_hidden, _NO_SEGMENT, flat(masks.key_segment, 1, keys))
        scaled = q.astype(jnp.float32) * settings.scale  # which the kernels do not do
        by_row = {
            "q": _heads_first(scaled.astype(q.dtype), queries),
            "k": _heads_first(k, keys),
            "v": _heads_first(v, keys),
            "segment_ids": SegmentIds(flat(masks.query_segment, queries, 1), key_ids),
        }
        return cls(settings, (height, width), live, sees, flat(ends, queries, 1), by_row)

    def forward(self, q: Heads) -> tuple[Heads, Softmax]:
        """Returns the output in the shape of `q`, and the softmax's state."""
        out, (log_sum,) = self._on_rows(
            _splash_attention_forward,
            {"fwd_mask_info": self._mask_info(inner_axis=1)},
            block_sizes=BlockSizes(*self.sides),
            residual_checkpoint_name=None,
            save_residuals=True,
        )
        log_sum = log_sum[:, :, : q.shape[1], None]
        sees_none = log_sum <= LOWEST  # such a query has got the mean of some values, or NaN
        out = jnp.where(sees_none.swapaxes(1, 2), 0, unpad(out.swapaxes(1, 2), q))
        return out, Softmax(jnp.maximum(log_sum, LOWEST), (~sees_none).astype(jnp.float32))

    def backward(self, cotangent: Cotangent) -> list[Heads]:
        """Returns the gradients of q, k and v, with their padding."""
        queries = self.ends.shape[1]
        (top, total), delta = jax.tree.map(lambda a: a[..., 0], cotangent.statistics(queries))
        saved = {
            "logsumexp": jnp.where(total == 0, -LOWEST, top + jnp.log(total)),
            "do": _heads_first(cotangent.d_out, queries),
            "di": delta,
        }
        blocks = {"bq": self.sides[0], "bkv": self.sides[1], **_LAYOUTS}
        by_query, by_key = ({"mask_info": self._mask_info(axis), **saved} for axis in (1, 0))
        dq = self._on_rows(_splash_attention_bwd_dq, by_query, **blocks)
        blocks |= {"bkv_compute": self.sides[1], "use_fused_bwd_kernel": False}
        _, dk, dv = self._on_rows(_splash_attention_bwd_dkv, by_key, **blocks)
        dq = dq.astype(jnp.float32) * self.settings.scale
        return [grad.swapaxes(1, 2) for grad in (dq, dk, dv)]

    def _mask_info(self, inner_axis: int) -> MaskInfo:
        """The masks of a kernel whose inner loop runs along this axis of the blocks."""
        live = jnp.moveaxis(self.live, inner_axis, 1)
        start, stop = (end[:, None] for end in live_range(live))
        # A block that is skipped names the nearest live one, so that nothing is fetched for it.
        fetched = jnp.clip(jnp.arange(live.shape[1])[None], start, jnp.maximum(stop - 1, 0))
        fetched = jnp.moveaxis(fetched, 1, inner_axis).astype(jnp.int16)
        tables = {"data_next": fetched[None], "block_mask": self.live.astype(jnp.int8)[None]}
        return _NO_MASKS._replace(**tables, q_sequence=self.ends)  # type: ignore[arg-type]

    def _on_rows(self, kernel: Callable[..., T], arrays: dict[str, PyTree], **static: object) -> T:
        cap = self.settings.score_transform
        call = functools.partial(
            kernel,
            sinks=None,
            is_mqa=False,
            mask_value=DEFAULT_MASK_VALUE,
            mask_function=self.sees,
            attn_logits_soft_cap=float(cap.cap) if isinstance(cap, SoftCap) else None,
            interpret=self.settings.interpret,
            **static,
        )
        arrays = arrays | self.by_row
        # The rows share their tables of blocks, or `vmap` would make a loop of launches.
        shared = _NO_MASKS._replace(q_sequence=0)  # type: ignore[arg-type]
        axes = {name: shared if isinstance(a, MaskInfo) else 0 for name, a in arrays.items()}
        return tpu.launch(jax.vmap(lambda row: call(**row), (axes,)), arrays["q"].dtype, arrays)


def _launches(q: Heads, k: Heads, v: Heads, masks: Masks, settings: Settings) -> Iterator[_Launch]:
    """Cuts the keys into runs that the kernels can take. Only a window ever needs a second."""
    step = k.shape[1] if masks.first_key is None else _WINDOWED_KEYS
    for start in range(0, k.shape[1], step):
        run = slice(start, start + step)
        own = jax.tree.map(operator.itemgetter((..., run)), masks.only(KEY_MASKS))
        yield _Launch.of(q, k[:, run], v[:, run], masks.updated(own), settings)


def forward(
    q: Heads, k: Heads, v: Heads, masks: Masks, settings: Settings
) -> tuple[Heads, Softmax]:
    parts = (launch.forward(q) for launch in _launches(q, k, v, masks, settings))
    out, softmax = functools.reduce(merge, parts)
    return out.astype(q.dtype), softmax


def backward(
    q: Heads, k: Heads, v: Heads, masks: Masks, settings: Settings, cotangent: Cotangent
) -> Gradients:
    parts = (launch.backward(cotangent) for launch in _launches(q, k, v, masks, settings))
    dq, dk, dv = zip(*parts, strict=True)
    grads = (sum(dq[1:], dq[0]), jnp.concatenate(dk, 1), jnp.concatenate(dv, 1))
    return *unpad(grads, (q, k, v)), Masks()


attend = sharded.tiled(Passes(forward, backward))
