"""Turning an image, and prompts in its pixel coordinates, into a model's arguments."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxshard.core.arrays import as_array
from jaxshard.core.images.files import ImageLike
from jaxshard.core.images.levels import ValueRange
from jaxshard.models.sam.mask_prompts import MASK_LOGIT, as_probabilities
from jaxshard.models.sam.masks import downscale
from jaxshard.models.sam.preprocessing import Preprocessing
from jaxshard.models.sam.prompts import pad_prompts
from jaxshard.models.sam.segmenter import Segmenter


def preprocessing_of(model: Segmenter, caller: str) -> Preprocessing:
    """The preprocessing that a model's checkpoint asks for. Errors name the `caller`."""
    if not isinstance(model, Segmenter):
        raise TypeError(f"{caller} needs a SamModel or a Sam2Model, not a {type(model).__name__}.")
    channels, side, _ = model.image_shape
    return model.preprocessing.from_files(model.origin.files, side, channels)


def scale_prompts(
    prompts: dict[str, np.ndarray], original: tuple[int, int], reshaped: tuple[int, int]
) -> dict[str, np.ndarray]:
    """Moves points and boxes from the original image's coordinates to the resized image's."""
    scale = (np.array(reshaped) / original)[::-1]
    return prompts | {
        name: (prompts[name] * np.resize(scale, prompts[name].shape[-1])).astype(np.float32)
        for name in prompts.keys() & {"input_points", "input_boxes"}
    }


def fitted_mask(
    model: Segmenter,
    mask: ArrayLike,
    original: tuple[int, int],
    reshaped: tuple[int, int],
    is_alone: bool,
) -> np.ndarray:
    """`input_masks` for one image, from a mask of the image's size or of `pred_masks`'.

    Args:
        is_alone: The prompt has neither a point nor a box.
    """
    values = np.asarray(as_array(mask, "mask"))
    values = values[0] if values.ndim == 3 and len(values) == 1 else values
    sizes = (original, model.mask_size)
    takes_any_size = model.preprocessing.stretches and values.ndim == 2 and values.size
    if values.shape not in sizes and not takes_any_size:
        raise ValueError(
            f"The mask has shape {np.shape(mask)}. Give one mask of the image's size, {original}, "
            f"or one of a prediction's logits, {model.mask_size}."
        )
    probabilities, is_mask = map(np.asarray, as_probabilities(values))
    side, low = model.image_shape[1], model.mask_size[0]
    # Where the two sizes are equal, logits are taken to be the model's own.
    if is_mask and values.shape == original:
        # Above zero, because a mask of nothing but zeros would be read as logits.
        values = downscale(probabilities, reshaped, side, low, 0).clip(np.finfo(np.float32).eps, 1)
    elif not is_mask and values.shape == original != model.mask_size:
        values = downscale(values, reshaped, side, low, -MASK_LOGIT)
    if is_alone and model.mask_needs_box and not is_mask:
        values = values > 0  # the model puts a box round a binary mask
    return values[None, None]


def prepare_inputs(
    model: Segmenter,
    image: ImageLike,
    *,
    points: Sequence[ArrayLike] | None = None,
    labels: Sequence[ArrayLike] | None = None,
    boxes: Sequence[ArrayLike | None] | None = None,
    mask: ArrayLike | None = None,
    true_masks: Sequence[ArrayLike] | None = None,
    value_range: ValueRange | None = None,
) -> dict[str, np.ndarray]:
    """A batch of one image for a `SamModel` or a `Sam2Model`, as its processor would make it.

    Args:
        image, value_range: As for `SamPredictor`.
        points: For each prompt a list of (x, y) in the image's pixels, which may be empty.
        labels: Nested alike. By default every point is foreground.
        boxes: For each prompt (left, top, right, bottom), or None.
        mask: One mask for all the prompts, or the only prompt, as for `SamPredictor.predict`.
        true_masks: For each prompt a mask of the image's size. They become the loss's `labels`.
    """
    preprocess = preprocessing_of(model, "prepare_inputs")
    pixels, original, reshaped = preprocess(image, value_range)
    inputs = {"pixel_values": pixels[None], "original_sizes": np.array([original])}
    if not preprocess.stretches:
        inputs["reshaped_input_sizes"] = np.array([reshaped])
    given = {"points": points, "labels": labels, "boxes": boxes, "true_masks": true_masks}
    counts = {name: len(entries) for name, entries in given.items() if entries is not None}
    if len(set(counts.values())) > 1 or 0 in counts.values():
        raise ValueError(f"Give each an entry for every prompt, but their lengths are {counts}.")
    if labels is not None and points is None:
        raise ValueError("labels describes points. Pass points too; masks go in true_masks.")
    if points is not None or boxes is not None:
        padded = pad_prompts(
            None if points is None else [points],
            None if labels is None else [labels],
            None if boxes is None else [boxes],
        )
        inputs |= scale_prompts(padded, original, reshaped)
    if mask is not None:
        has_point = points is not None and any(map(np.size, points))
        is_alone = not has_point and (boxes is None or all(box is None for box in boxes))
        inputs["input_masks"] = fitted_mask(model, mask, original, reshaped, is_alone)
    if true_masks is not None:
        if wrong := [np.shape(true) for true in true_masks if np.shape(true) != original]:
            raise ValueError(
                f"An entry of true_masks has shape {wrong[0]}, but the image is {original}. Give "
                "a list with a mask of that size for each prompt."
            )
        small = [preprocess.true_mask(true, model.mask_size[0]) for true in true_masks]
        inputs["labels"] = np.stack(small)[None]
    return inputs
