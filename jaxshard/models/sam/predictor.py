"""Segmenting one image interactively or automatically, in its own pixel coordinates."""

from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxshard.core.images.files import ImageLike
from jaxshard.core.images.levels import ValueRange
from jaxshard.core.trees import eval_view
from jaxshard.models.sam.inputs import fitted_mask, preprocessing_of, scale_prompts
from jaxshard.models.sam.masks import bounding_box, stability, suppress_overlaps, upscale
from jaxshard.models.sam.prompts import PADDING, pad_prompts
from jaxshard.models.sam.segmenter import Segmenter

_POINT_BUCKET = 16  # points are padded to a multiple of this, so that a click compiles nothing


class Prediction(NamedTuple):
    """The masks for one prompt. For several boxes, each field has a leading axis of boxes."""

    masks: np.ndarray  # [masks, height, width], boolean
    scores: np.ndarray  # [masks], the predicted IoU
    logits: np.ndarray  # at low resolution; pass one back as `mask` to refine it


class Segment(NamedTuple):
    """One thing that `automatic_masks` found."""

    mask: np.ndarray  # [height, width], boolean
    score: float
    stability: float
    box: tuple[int, int, int, int]  # left, top, right, bottom
    point: tuple[float, float]  # the (x, y) that prompted it


class SamPredictor:
    """Encodes an image once, then answers prompts, with a `SamModel` or a `Sam2Model` in eval mode.

    An image is a path, a PIL image, or a `[height, width]` or `[height, width, channels]` array.
    `value_range` is as in `set_image`.
    """

    def __init__(
        self,
        model: Segmenter,
        image: ImageLike | None = None,
        *,
        value_range: ValueRange | None = None,
    ) -> None:
        self._preprocess = preprocessing_of(model, "SamPredictor")
        self.model, self.side = eval_view(model), self._preprocess.side
        self.image_embeddings: jax.Array | tuple[jax.Array, ...] | None = None
        if image is not None:
            self.set_image(image, value_range=value_range)
        elif value_range is not None:
            raise ValueError("value_range describes an image. Pass it with one, or to set_image.")

    def set_image(self, image: ImageLike, *, value_range: ValueRange | None = None) -> None:
        """Encodes an image, prepared as the checkpoint's processor settings say.

        Args:
            value_range: The values that become black and white, like (0, 4095). By default the
                image's least and greatest, ignoring hot pixels and no-data; for 8 bits, 0 and 255.
        """
        pixels, original, reshaped = self._preprocess(image, value_range)
        self.image_embeddings = self.model.get_image_embeddings(pixels[None])
        self._original, self._reshaped = original, reshaped

    def predict(
        self,
        points: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        box: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
        multimask_output: bool = True,
    ) -> Prediction:
        """The masks for one prompt, or for each of several boxes.

        Args:
            points: One (x, y) or a list of them, in the image's pixels.
            labels: For each point 1 (foreground, the default) or 0 (background).
            box: (left, top, right, bottom), or a list of boxes. With a list, `points` and `labels`
                have an entry for each box, and so may `mask`.
            mask: A binary mask or probabilities of the image's size, or one of an earlier
                prediction's `logits`.
        """
        self._check_ready()
        if not _is_list(box) or (len(box) and np.ndim(box[0]) == 0):
            return self._predict_one(points, labels, box, mask, multimask_output)
        count, is_shared = len(box), mask is None or np.ndim(mask) == 2
        prompts = zip(
            _for_each_box(points, count, "points"),
            _for_each_box(labels, count, "labels"),
            box,
            [mask] * count if is_shared else _for_each_box(mask, count, "mask"),
            strict=True,
        )
        if predictions := [self._predict_one(*prompt, multimask_output) for prompt in prompts]:
            return Prediction(*map(np.stack, zip(*predictions, strict=True)))
        decoder = self.model.config.mask_decoder_config
        empty = (0, decoder.num_multimask_outputs if multimask_output else 1)
        return Prediction(
            np.zeros((*empty, *self._original), bool),
            np.zeros(empty, np.float32),
            np.zeros((*empty, *self.model.mask_size), np.float32),
        )

    def _predict_one(
        self,
        points: ArrayLike | None,
        labels: ArrayLike | None,
        box: ArrayLike | None,
        mask: ArrayLike | None,
        multimask_output: bool,
    ) -> Prediction:
        points = np.asarray([] if points is None else points, np.float32)
        points = points[None] if points.shape == (2,) else points
        if not points.ndim:
            raise ValueError("A point is (x, y). With several boxes, give each its own points.")
        is_alone = not len(points) and box is None
        if is_alone and mask is None:
            raise ValueError(
                "Give points, a box or a mask; or call automatic_masks for everything."
            )
        prompt = pad_prompts([[points]], None if labels is None else [[np.ravel(labels)]], [[box]])
        self._check_inside(points, box)
        spare = -prompt["input_labels"].shape[2] % _POINT_BUCKET
        for name in ("input_points", "input_labels"):
            widths = [(0, spare * (axis == 2)) for axis in range(prompt[name].ndim)]
            prompt[name] = np.pad(prompt[name], widths, constant_values=PADDING)
        if mask is not None:
            prompt["input_masks"] = fitted_mask(
                self.model, mask, self._original, self._reshaped, is_alone
            )
        logits, scores = self._decode(prompt, multimask_output)
        return Prediction(self._upscale(logits[0]) > 0, scores[0], logits[0])

    def automatic_masks(
        self,
        *,
        points_per_side: int = 32,
        points_per_batch: int = 32,
        min_score: float = 0.88,
        min_stability: float = 0.95,
        max_overlap: float = 0.7,
    ) -> list[Segment]:
        """Everything that a grid of points finds, best score first.

        Args:
            min_score: The least predicted IoU.
            min_stability: The least IoU between a mask thresholded at +1 and at -1.
            max_overlap: The most IoU that a mask's box may have with a better mask's.
        """
        self._check_ready()
        if min(points_per_side, points_per_batch) < 1:
            raise ValueError("points_per_side and points_per_batch must be at least 1.")
        steps = (np.arange(points_per_side) + 0.5) / points_per_side
        grid = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2) * self._original[::-1]
        size, found = min(points_per_batch, len(grid)), []
        for start in range(0, len(grid), size):
            points = grid[start : start + size]
            full_batch = np.resize(points, (1, size, 1, 2))  # one shape, so one compilation
            logits, scores = self._decode({"input_points": full_batch}, True)
            for index in zip(*np.nonzero(scores[: len(points)] >= min_score), strict=True):
                full = self._upscale(logits[index])
                if (mask_stability := stability(full)) >= min_stability and full.max() > 0:
                    point = tuple(points[index[0]].tolist())
                    score, box = float(scores[index]), bounding_box(full > 0)
                    # To save memory, `mask` holds the small logits until the overlaps are dropped.
                    found.append(Segment(logits[index].copy(), score, mask_stability, box, point))
        boxes = np.reshape([segment.box for segment in found], (-1, 4))
        kept = suppress_overlaps(boxes, np.array([segment.score for segment in found]), max_overlap)
        return [found[i]._replace(mask=self._upscale(found[i].mask) > 0) for i in kept]

    def _check_ready(self) -> None:
        if self.image_embeddings is None:
            raise ValueError("There is no image yet. Call set_image first.")

    def _check_inside(self, points: np.ndarray, box: ArrayLike | None) -> None:
        height, width = self._original
        for x, y in points:
            if not (0 <= x <= width and 0 <= y <= height):
                raise ValueError(
                    f"The point ({x:g}, {y:g}) lies outside the image, which is {width} wide and "
                    f"{height} high. Points are (x, y), in pixels."
                )
        corners = np.zeros(4) if box is None else np.asarray(box)
        if not (corners[:2].clip(0) <= corners[2:]).all():
            raise ValueError(
                f"The box {box!s} is empty. Give (left, top, right, bottom), in pixels."
            )

    def _decode(
        self, prompt: dict[str, np.ndarray], multimask: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        prompt = scale_prompts(prompt, self._original, self._reshaped)
        output = self.model(
            image_embeddings=self.image_embeddings, multimask_output=multimask, **prompt
        )
        logits, scores = (np.asarray(output[n], np.float32) for n in ("pred_masks", "iou_scores"))
        return logits[0], scores[0]

    def _upscale(self, logits: np.ndarray) -> np.ndarray:
        reshaped = () if self._preprocess.stretches else self._reshaped
        return upscale(logits, self._original, reshaped, (self.side, self.side))


def _is_list(value: object) -> TypeGuard[Sequence[ArrayLike]]:
    """True for a list, a tuple, or any library's array."""
    return hasattr(value, "__len__")


def _for_each_box(entries: ArrayLike | None, count: int, name: str) -> Sequence[ArrayLike | None]:
    if entries is None:
        return [None] * count
    if not _is_list(entries) or len(entries) != count:
        raise ValueError(f"There are {count} boxes, so {name} must have an entry for each.")
    return entries
