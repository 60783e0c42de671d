"""Resizing between SAM's low-resolution logits and an image, and filtering masks, in NumPy."""

import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxshard.core.images.pixels import pair, resize_matrix, smooth_resize_matrix


def post_process_masks(
    pred_masks: jax.Array | np.ndarray | Sequence[ArrayLike],
    original_sizes: ArrayLike,
    reshaped_input_sizes: ArrayLike | None,
    mask_threshold: float = 0.0,
    binarize: bool = True,
    pad_size: int | Sequence[int] | Mapping[str, int] | None = None,
) -> list[np.ndarray]:
    """For each image, its `[prompts, masks, height, width]` masks at the original size.

    Args:
        original_sizes, reshaped_input_sizes: Each image's (height, width), from the processor.
            For SAM 2, which pads nothing, the second is None.
        binarize: If false, gives logits.
        pad_size: The model's image size. By default the longer side of the reshaped input, which
            is what the processor makes it.
    """
    given = (original_sizes, reshaped_input_sizes)
    sizes = [np.asarray(size) for size in given if size is not None]
    if original_sizes is None or any(size.shape != (len(pred_masks), 2) for size in sizes):
        raise ValueError(
            f"pred_masks is for {len(pred_masks)} images, so both sizes must be "
            f"[{len(pred_masks)}, 2], but they are {' and '.join(str(s.shape) for s in sizes)}."
        )
    if pad_size is not None and not isinstance(pad_size, int | Sequence):
        pad_size = (pad_size["height"], pad_size["width"])
    results = []
    for logits, original, *reshaped in zip(pred_masks, *sizes, strict=True):
        padding = (reshaped[0], pair(pad_size or max(reshaped[0]))) if reshaped else ()
        full = upscale(logits, original, *padding)
        results.append(full > mask_threshold if binarize else full)
    return results


@functools.lru_cache(maxsize=8)
def _axis_matrix(low: int, padded: int, kept: int, final: int) -> np.ndarray:
    return resize_matrix(kept, final, "linear") @ resize_matrix(low, padded, "linear")[:kept]


def upscale(
    logits: ArrayLike,
    original: Sequence[int],
    reshaped: Sequence[int] = (),
    padded: Sequence[int] = (),
) -> np.ndarray:
    """Resizes to the padded input, drops the padding and resizes to the original, in one go.

    With no `reshaped` size, it resizes straight to the original.
    """
    logits = np.asarray(logits, np.float32)
    if not len(reshaped):
        reshaped = padded = logits.shape[-2:]
    down, across = map(_axis_matrix, logits.shape[-2:], padded, reshaped, original)
    return down @ logits @ across.T


def downscale(
    mask: np.ndarray, reshaped: tuple[int, int], padded: int, low: int, outside: float
) -> np.ndarray:
    """The reverse of `upscale`: `[low, low]` values, which are `outside` over the padding."""
    down, across = (
        smooth_resize_matrix(padded, low)[:, :kept] @ smooth_resize_matrix(full, kept)
        for full, kept in zip(mask.shape, reshaped, strict=True)
    )
    return down @ (mask.astype(np.float32) - outside) @ across.T + outside


def stability(logits: np.ndarray) -> float:
    """The IoU of the masks at thresholds +1 and -1."""
    return int(np.count_nonzero(logits > 1)) / max(int(np.count_nonzero(logits > -1)), 1)


def bounding_box(mask: np.ndarray) -> tuple[int, int, int, int]:
    """(left, top, right, bottom) of a mask that is not empty; right and bottom lie just outside."""
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


def suppress_overlaps(boxes: np.ndarray, scores: np.ndarray, max_overlap: float) -> list[int]:
    """The boxes, best first, whose IoU with every better kept one is at most `max_overlap`."""
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    kept: list[int] = []
    for index in np.argsort(-scores, kind="stable").tolist():
        starts = np.maximum(boxes[kept, :2], boxes[index, :2])
        ends = np.minimum(boxes[kept, 2:], boxes[index, 2:])
        shared = (ends - starts).clip(0).prod(1)
        if (shared <= max_overlap * (areas[kept] + areas[index] - shared)).all():
            kept.append(index)
    return kept
