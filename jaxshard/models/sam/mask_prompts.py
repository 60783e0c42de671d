"""Masks as prompts. SAM reads logits, so binary masks and probabilities are converted."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.core.trees import inspected, jit_arrays
from jaxshard.models.sam.prompts import PADDING, Prompts

Array = jax.Array | np.ndarray
MASK_LOGIT = 10.0  # inside a binary mask, and its negative outside, as in SAM 2's tracking
_PIXELS = (-2, -1)


def as_probabilities(masks: Array) -> tuple[Array, Array]:
    """Returns `[..., height, width]` masks as probabilities, and `[..., 1, 1]`: false for logits.

    A mask counts as logits if it has negative values (unless it holds only -1 and 1), is all zero,
    or is positive everywhere and exceeds 1. Each is judged by its own values alone, so it means
    the same in any batch, and under jit.
    """
    xp = masks.__array_namespace__()
    is_float = jnp.issubdtype(masks.dtype, jnp.floating)
    masks = masks.astype(np.float32)
    low, high = masks.min(_PIXELS, keepdims=True), masks.max(_PIXELS, keepdims=True)
    is_probability = (low >= 0) & (high > 0) & (high <= 1)
    from_zero = (low == 0) & (high > 0) if is_float else low >= 0
    is_sign = xp.all(abs(masks) == 1, axis=_PIXELS, keepdims=True)
    return xp.where(is_probability, masks, masks > 0), is_probability | from_zero | is_sign


@jit_arrays
def as_logits(masks: Array) -> tuple[jax.Array, Array]:
    """Masks of any kind as logits, and `[..., 1, 1]`: true for those that were not."""
    probabilities, converted = as_probabilities(masks)
    least = jax.nn.sigmoid(-MASK_LOGIT - 1)  # keeps the gradient finite
    logits = jax.scipy.special.logit(jnp.clip(probabilities, least, 1 - least))
    logits = logits.clip(-MASK_LOGIT, MASK_LOGIT)
    return jnp.where(converted, logits, masks.astype(jnp.float32)), converted


def with_boxes_round_masks(prompts: Prompts, chosen: Array, image_size: int) -> Prompts:
    """Gives the mask's bounding box to each `chosen` image that has neither a point nor a box."""
    if prompts.per_image > 1 or inspected(lambda flags: flags.any(), chosen) is False:
        return prompts
    return prompts._replace(boxes=_bounding_boxes(prompts, chosen, image_size))


@jit_arrays
def _bounding_boxes(prompts: Prompts, chosen: Array, image_size: int) -> jax.Array:
    assert prompts.masks is not None
    logits = prompts.masks[..., 0]
    # After downscaling, a thin object may have no positive pixel. Its strongest ones then count.
    peak = logits.max(_PIXELS, keepdims=True)
    inside = (logits > -MASK_LOGIT) & ((logits > 0) | ((peak <= 0) & (logits > peak - 1)))
    occupied, side = jnp.stack([inside.any(1), inside.any(2)], 1), logits.shape[1]
    corners = jnp.concatenate([occupied.argmax(2), side - occupied[..., ::-1].argmax(2)], 1)
    has_object = (chosen.ravel() & inside.any(_PIXELS))[:, None]
    needs_box = has_object & ~prompts.has_point_or_box(len(occupied))
    given = PADDING if prompts.boxes is None else prompts.boxes
    return jnp.where(needs_box[..., None], corners[:, None] * (image_size / side), given)
