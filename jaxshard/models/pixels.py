"""Checking the pixels that a vision model is given."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxshard.arrays import as_array
from jaxshard.layers.images import pair


class ImageInputs(NamedTuple):
    """A vision model's checked arguments. The images are channels-last."""

    images: Any
    wanted: Any
    labels: Any = None
    problem: str | None = None


def channels_last(pixel_values: Any, config: Any, *, any_size: bool = False, hint: str = "") -> Any:
    """A processor's `[batch, channels, height, width]` output, checked and made channels-last."""
    size, patch = pair(config.image_size), pair(config.patch_size)
    channels = getattr(config, "num_channels", 3)
    expected = f"[batch, {channels}, {size[0]}, {size[1]}]"
    if pixel_values is None:
        raise ValueError(f"Pass pixel_values, of shape {expected}.")
    pixels = as_array(pixel_values, "pixel_values")
    wrong = f"pixel_values has shape {pixels.shape}, but must be {expected}."
    if pixels.ndim != 4 or not len(pixels) or pixels.shape[1] != channels:
        if pixels.ndim == 4 and pixels.shape[3] == channels:
            raise ValueError(f"{wrong} It looks channels-last: use .transpose(0, 3, 1, 2).")
        raise ValueError(f"{wrong} The model's processor makes that, with return_tensors='np'.")
    whole_patches = tuple(side - side % step for side, step in zip(size, patch, strict=True))
    too_small = any(side < step for side, step in zip(pixels.shape[2:], patch, strict=True))
    if too_small or not (any_size or pixels.shape[2:] in (size, whole_patches)):
        raise ValueError(f"{wrong} Resize with the model's processor{hint}.")
    check_normalised(pixels, "pixel_values")
    return pixels.transpose(0, 2, 3, 1)


def check_normalised(pixels: Any, name: str) -> None:
    if not jnp.issubdtype(pixels.dtype, jnp.floating):
        raise ValueError(f"{name} is {pixels.dtype}. Scale and normalise it, as a processor does.")
