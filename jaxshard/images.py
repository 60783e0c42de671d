"""Images: checking a model's pixels, and resizing as PyTorch does."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxshard.annotations import Config
from jaxshard.arrays import as_array

_CUBIC = -0.75  # PyTorch's constant; jax.image.resize uses -0.5


def pair(size: int | Sequence[int]) -> tuple[int, int]:
    """A size as (height, width)."""
    height, width = (size, size) if isinstance(size, int | np.integer) else size
    return int(height), int(width)


def resize_matrix(old: int, new: int, method: str) -> np.ndarray:
    """`[new, old]` weights of a "linear" or "cubic" resize by pixel centres, not antialiased."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    distance = np.abs(taps - centres)
    if method == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
        weights = np.where(distance <= 1, near, _CUBIC * (distance - 1) * (distance - 2) ** 2)
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix.astype(np.float32)


def resize_grid(grid: Any, size: tuple[int, ...]) -> Any:
    """A `[height, width, features]` table, of NumPy or JAX, resized bicubically."""
    if grid.shape[:2] == size:
        return grid
    down, across = (resize_matrix(*sides, "cubic") for sides in zip(grid.shape, size, strict=False))
    einsum = grid.__array_namespace__().einsum
    return einsum("jw,iwf->ijf", across, einsum("ih,hwf->iwf", down, grid))


class ImageInputs(NamedTuple):
    """A vision model's checked arguments. The images are channels-last."""

    images: Any
    wanted: Any
    labels: Any = None
    problem: str | None = None


def channels_last(
    pixel_values: Any, config: Config, *, any_size: bool = False, hint: str = ""
) -> Any:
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
