"""What a checkpoint's image processor does to an image before the encoder."""

import dataclasses
import json
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from jaxshard.fields import check_types
from jaxshard.pictures import as_picture

_Size = int | list[int] | dict[str, int | None]
_Channels = float | int | list[float | int]
_SWITCHES = (
    "do_resize",
    "do_rescale",
    "do_normalize",
    "do_pad",
    "do_center_crop",
    "do_convert_rgb",
)
_TYPES = dict.fromkeys(_SWITCHES, bool | None) | {
    "size": _Size | None,
    "pad_size": _Size | None,
    "resample": int | None,
    "rescale_factor": float | int | None,
    "image_mean": _Channels | None,
    "image_std": _Channels | None,
    "input_data_format": str | None,
}
_DEFAULTS = dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "do_pad"), True) | {
    "rescale_factor": 1 / 255,
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
}


class Prepared(NamedTuple):
    pixels: np.ndarray  # [channels, side, side]
    original: tuple[int, int]  # the image's height and width
    reshaped: tuple[int, int]  # of the top left part of `pixels` that shows it


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """A processor's settings, checked against a model's square input."""

    where: str  # the file, for messages
    side: int
    channels: int
    longest_edge: int | None  # None leaves the size as it is
    resample: Image.Resampling
    factor: float | None
    mean: np.ndarray
    std: np.ndarray
    pads: bool
    channels_first: bool

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], side: int, channels: int = 3) -> Self:
        """The settings among a checkpoint's files. Without any, those that SAM was trained with."""
        where, stored = _stored_settings(files)
        check_types(stored, _TYPES, where)
        settings: dict[str, Any] = _DEFAULTS | stored

        def require(holds: Any, key: str, wanted: str) -> None:
            if not holds:
                found = f"{where} has {key} = {settings.get(key)!r}"
                raise ValueError(f"{found}, which must be {wanted}. Correct it.")

        def by_channel(key: str) -> np.ndarray:
            values = np.array(settings[key], np.float64).ravel()  # None becomes NaN
            fits = len(values) in (1, channels) and np.isfinite(values).all()
            require(fits, key, f"a number, or one for each of the model's {channels} channels")
            return values

        if channels not in (1, 3):
            raise ValueError(
                f"The model has num_channels = {channels}, and pictures have 1 or 3. Call the "
                "model with your own pixel_values."
            )
        require(not stored.get("do_center_crop"), "do_center_crop", "false for masks to align")
        resample = (
            Image.Resampling.BILINEAR if stored.get("resample") is None else stored["resample"]
        )
        require(resample in list(Image.Resampling), "resample", "a filter of Pillow's, 0 to 5")
        order = stored.get("input_data_format") or "channels_last"
        orders = ("channels_first", "channels_last")
        require(order in orders, "input_data_format", " or ".join(orders))
        factor = settings["rescale_factor"] if settings["do_rescale"] else None
        require(
            not settings["do_rescale"] or 0 < (factor or 0) < np.inf, "rescale_factor", "over 0"
        )
        mean, std = np.zeros(1), np.ones(1)
        if settings["do_normalize"]:
            mean, std = by_channel("image_mean"), by_channel("image_std")
            require(std.all(), "image_std", "without a zero")
        edge = None
        if settings["do_resize"]:
            size = stored.get("size", {"longest_edge": side})
            given = {k for k in size if size[k] is not None} if isinstance(size, dict) else None
            is_edge = given == {"longest_edge"} and size["longest_edge"] > 0
            require(is_edge, "size", f"like {{'longest_edge': {side}}}")
            edge = size["longest_edge"]
        padded = stored.get("pad_size") if settings["do_pad"] else None
        if isinstance(padded, dict):
            padded = [padded.get("height") or 0, padded.get("width") or 0]
        sides = np.ravel(side if padded is None else padded)
        require(len(sides) in (1, 2) and sides.min() > 0, "pad_size", "a height and a width")
        if (edge or 0) > side or (sides != side).any():
            key = "pad_size" if (sides != side).any() else "size"
            warnings.warn(
                f"{where} has {key} = {stored[key]!r}, but the model's image_size is {side}. "
                "Images are fitted to the model.",
                stacklevel=3,
            )
            edge = edge and min(side, max(1, round(edge * side / int(sides.max()))))
        return cls(
            where=where,
            side=side,
            channels=channels,
            longest_edge=edge,
            resample=Image.Resampling(resample),
            factor=factor,
            mean=mean,
            std=std,
            pads=bool(settings["do_pad"]),
            channels_first=order == "channels_first",
        )

    def reshaped(self, height: int, width: int) -> tuple[int, int]:
        """The size of an image once it is resized, and before it is padded."""
        if self.longest_edge is not None:
            scale = self.longest_edge / max(height, width)
            height, width = (max(1, int(length * scale + 0.5)) for length in (height, width))
        too_large = max(height, width) > self.side
        if too_large or not (self.pads or height == width == self.side):
            raise ValueError(
                f"The model takes {self.side} by {self.side} pixels, and the image has {height} by "
                f"{width}, as {self.where} turns {'do_resize' if too_large else 'do_pad'} off. "
                "Turn it on, or give an image that fits."
            )
        return height, width

    def __call__(self, image: Any, value_range: Any = None) -> Prepared:
        factor = self.factor
        if hasattr(image, "shape"):
            image = np.asarray(image)
            if self.channels_first and image.ndim == 3 and len(image) in (1, 3, 4):
                image = np.moveaxis(image, 0, -1)
            if factor is None and image.dtype.kind == "f" and not ((image < 0) | (image > 1)).any():
                # A processor that does not rescale expects its caller to have done so.
                factor, value_range = 1 / 255, (0, 1) if value_range is None else value_range
        picture = as_picture(image, value_range).convert("RGB" if self.channels == 3 else "L")
        height, width = self.reshaped(picture.height, picture.width)
        values = np.atleast_3d(np.asarray(picture.resize((width, height), self.resample)))
        pixels = np.zeros((self.side, self.side, self.channels), np.float32)
        pixels[:height, :width] = (values * float(factor or 1) - self.mean) / self.std
        return Prepared(pixels.transpose(2, 0, 1), (picture.height, picture.width), (height, width))


def _stored_settings(files: Mapping[str, bytes]) -> tuple[str, dict[str, Any]]:
    """As in transformers, settings nested in the processor's file hide the other file whole."""

    def content(name: str) -> dict[str, Any]:
        try:
            found = json.loads(files.get(name, "{}"))
        except ValueError:
            found = None
        if not isinstance(found, dict):
            raise ValueError(f"{name} is no JSON object. Mend it, or fetch it again.")
        return found

    outer = content(name := "processor_config.json")
    check_types(outer, {"image_processor": dict | None}, name)
    if outer.get("image_processor") is not None:
        return name, outer["image_processor"]
    return (name := "preprocessor_config.json"), content(name)
