"""SAM's training losses. Each takes `[..., height, width]` logits and gives one value a mask."""

import jax
import jax.numpy as jnp
import optax

_FOCAL_WEIGHT = 20  # beside dice and IoU at 1, as in the paper
_PIXELS = (-2, -1)


def _in_float32(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    return logits.astype(jnp.float32), jnp.broadcast_to(targets, logits.shape).astype(jnp.float32)


def focal_loss(
    logits: jax.Array, targets: jax.Array, *, alpha: float = 0.25, gamma: float = 2.0
) -> jax.Array:
    """The pixels' mean binary cross-entropy, with the easy ones weighted down."""
    logits, targets = _in_float32(logits, targets)
    return optax.sigmoid_focal_loss(logits, targets, alpha=alpha, gamma=gamma).mean(_PIXELS)


def dice_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """`1 - (2 overlap + 1) / (predicted area + true area + 1)`, on probabilities."""
    logits, targets = _in_float32(logits, targets)
    predicted = jax.nn.sigmoid(logits)
    overlap = (predicted * targets).sum(_PIXELS)
    return 1 - (2 * overlap + 1) / ((predicted + targets).sum(_PIXELS) + 1)


def iou_loss(scores: jax.Array, logits: jax.Array, targets: jax.Array) -> jax.Array:
    """The squared error of each predicted score against the IoU that its mask really has."""
    logits, targets = _in_float32(logits, targets)
    predicted, true = logits > 0, targets > 0.5
    overlap, union = (predicted & true).sum(_PIXELS), (predicted | true).sum(_PIXELS)
    return jnp.square(
        scores.astype(jnp.float32) - jnp.where(union, overlap / jnp.maximum(union, 1), 1)
    )


def prompt_loss(scores: jax.Array, logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Each prompt's loss, from `[..., masks, height, width]` logits and its one true mask.

    Only the best mask is trained, which lets the others answer an ambiguous prompt differently.
    """
    targets = targets[..., None, :, :]
    by_mask = _FOCAL_WEIGHT * focal_loss(logits, targets) + dice_loss(logits, targets)
    return by_mask.min(-1) + iou_loss(scores, logits, targets).mean(-1)
