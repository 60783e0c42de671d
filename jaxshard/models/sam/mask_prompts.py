"""A mask as a prompt. SAM reads logits, and people also have binary masks and probabilities."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.core.trees import inspected, jit_arrays
from jaxshard.models.sam.prompts import PADDING, Prompts

Array = jax.Array | np.ndarray
SURE = 10.0  # the logit inside a binary mask, as in SAM 2's tracking; outside it is the negative
_PIXELS = (-2, -1)


def as_probabilities(masks: Array) -> tuple[Array, Array]:
    """`[..., height, width]` masks from 0 to 1, and `[..., 1, 1]`: false for those that are logits.

    Each is judged by its own values, so it means the same in any batch, and under jit. Logits have
    negative values, or are all zero, or cover the whole image and pass 1.
    """
    xp = masks.__array_namespace__()
    is_float = jnp.issubdtype(masks.dtype, jnp.floating)
    masks = masks.astype(np.float32)
    low, high = masks.min(_PIXELS, keepdims=True), masks.max(_PIXELS, keepdims=True)
    is_share = (low >= 0) & (high > 0) & (high <= 1)
    from_zero = (low == 0) & (high > 0) if is_float else low >= 0
    is_sign = xp.all(abs(masks) == 1, axis=_PIXELS, keepdims=True)
    return xp.where(is_share, masks, masks > 0), is_share | from_zero | is_sign


@jit_arrays
def as_logits(masks: Array) -> tuple[jax.Array, Array]:
    """Masks of any kind as logits, and `[..., 1, 1]`: true for those that were not."""
    shares, converted = as_probabilities(masks)
    least = jax.nn.sigmoid(-SURE - 1)  # keeps the gradient finite
    logits = jax.scipy.special.logit(jnp.clip(shares, least, 1 - least)).clip(-SURE, SURE)
    return jnp.where(converted, logits, masks.astype(jnp.float32)), converted


def with_boxes_round_masks(prompts: Prompts, chosen: Array, image_size: int) -> Prompts:
    """Gives the mask's bounding box to each `chosen` image that has neither a point nor a box."""
    if prompts.per_image > 1 or inspected(lambda each: each.any(), chosen) is False:
        return prompts
    return prompts._replace(boxes=_boxes(prompts, chosen, image_size))


@jit_arrays
def _boxes(prompts: Prompts, chosen: Array, image_size: int) -> jax.Array:
    logits = prompts.masks[..., 0]
    # Shrinking may have left a thin object no pixel that it covers by half.
    peak = logits.max(_PIXELS, keepdims=True)
    inside = (logits > -SURE) & ((logits > 0) | ((peak <= 0) & (logits > peak - 1)))
    lines, side = jnp.stack([inside.any(1), inside.any(2)], 1), logits.shape[1]
    corners = jnp.concatenate([lines.argmax(2), side - lines[..., ::-1].argmax(2)], 1)
    wanted = (chosen.ravel() & inside.any(_PIXELS))[:, None] & ~prompts.has_point_or_box(len(lines))
    given = PADDING if prompts.boxes is None else prompts.boxes
    return jnp.where(wanted[..., None], corners[:, None] * (image_size / side), given)
