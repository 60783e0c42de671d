"""Opening a user's photograph."""

import os
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from jaxshard.paths import local_path


def as_picture(image: Any) -> Image.Image:
    """An upright RGB picture from a path, a PIL image or a uint8 array."""
    if isinstance(image, str | os.PathLike):
        with Image.open(local_path(image)) as opened:
            return as_picture(ImageOps.exif_transpose(opened))  # upright, as a viewer shows it
    if isinstance(image, Image.Image):
        if image.mode.startswith("I;16"):  # converting would clip it at 255
            return as_picture((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGB")
    array = np.asarray(image)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(
            f"The image is {array.dtype} of shape {array.shape}. Give uint8 [height, width, 3], a "
            "PIL image, or a path."
        )
    return Image.fromarray(array.squeeze(2) if array.shape[2:] == (1,) else array).convert("RGB")
