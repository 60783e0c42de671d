"""SAM's prompts: checking their shapes, and padding ragged ones."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from jaxshard.core.arrays import as_array
from jaxshard.core.trees import inspected, is_traced
from jaxshard.layers.bad_inputs import zero_where_bad

FOREGROUND, BACKGROUND, NO_POINT, PADDING = 1, 0, -1, -10
LABELS = (FOREGROUND, BACKGROUND, NO_POINT, PADDING)
CORNERS = (2, 3)  # a box's, among the kinds of point
_MEANINGS = {
    FOREGROUND: "foreground",
    BACKGROUND: "background",
    NO_POINT: "no point",
    PADDING: "padding",
    CORNERS[0]: "a box's top left",
    CORNERS[1]: "its bottom right",
}


class Prompts(NamedTuple):
    """Each image's prompts. A prompt has any number of points and at most one box."""

    points: Float[Array, "batch prompts points 2"] | None = None  # (x, y)
    labels: Int[Array, "batch prompts points"] | None = None
    boxes: Float[Array, "batch prompts 4"] | None = None  # all negative where a prompt has none
    masks: Float[Array, "batch height width 1"] | None = None

    @property
    def per_image(self) -> int:
        """The number of prompts for each image."""
        given = self.boxes if self.points is None else self.points
        return 1 if given is None else given.shape[1]

    @property
    def has_box(self) -> Bool[Array, "batch prompts"] | bool:
        return self.boxes is not None and (self.boxes >= 0).any(-1)

    def has_point_or_box(self, batch: int) -> Bool[Array, "batch prompts"]:
        has_point = self.labels is not None and (self.labels != PADDING).any(-1)
        return jnp.broadcast_to(has_point | self.has_box, (batch, self.per_image))

    def is_real(self, batch: int) -> Bool[Array, "batch prompts"]:
        """False for a prompt that is only padding."""
        is_bare = self.points is None and self.boxes is None
        is_masked = self.masks is not None and self.per_image == 1
        return self.has_point_or_box(batch) | is_bare | is_masked


def checked_prompts(
    batch: int,
    mask_size: tuple[int, int],
    input_points: ArrayLike | None = None,
    input_labels: ArrayLike | None = None,
    input_boxes: ArrayLike | None = None,
    input_masks: ArrayLike | None = None,
    *,
    known: Sequence[int] = LABELS,
) -> Prompts:
    """Checks prompts in the shapes that a processor gives for NumPy or for PyTorch."""
    prompts = Prompts()
    if input_points is not None:
        given = as_array(input_points, "input_points")
        points = given[:, None] if given.ndim == 3 else given
        if points.ndim != 4 or points.shape[::3] != (batch, 2) or not points.size:
            raise ValueError(
                f"input_points has shape {given.shape}, but must be [{batch}, prompts, points, 2], "
                f"or [{batch}, points, 2] for one prompt an image."
            )
        labels = _checked_labels(input_labels, points.shape[:3], known)
        prompts = Prompts(points.astype(jnp.float32), labels)
    elif input_labels is not None:
        raise ValueError("input_labels describes points. Pass input_points too.")
    if input_boxes is not None:
        boxes = as_array(input_boxes, "input_boxes")
        if boxes.ndim != 3 or boxes.shape[::2] != (batch, 4) or not boxes.size:
            raise ValueError(
                f"input_boxes has shape {boxes.shape}, but must be [{batch}, prompts, 4]."
            )
        if prompts.points is not None and prompts.per_image != boxes.shape[1]:
            raise ValueError(
                f"There are {boxes.shape[1]} boxes an image, so input_points must be [{batch}, "
                f"{boxes.shape[1]}, points, 2], with each box's points, but it is {given.shape}."
            )
        prompts = prompts._replace(boxes=boxes.astype(jnp.float32))
    if input_masks is not None:
        masks = as_array(input_masks, "input_masks")
        if masks.shape not in ((batch, 1, *mask_size), (batch, *mask_size)):
            raise ValueError(
                f"input_masks has shape {masks.shape}, but must be {[batch, 1, *mask_size]}, "
                "like one of pred_masks. jaxshard.models.sam.prepare_inputs(..., mask=mask) fits a "
                "mask of the image's size."
            )
        prompts = prompts._replace(masks=masks.reshape(batch, *mask_size, 1).astype(jnp.float32))
    return prompts


def _checked_labels(
    input_labels: ArrayLike | None, shape: tuple[int, ...], known: Sequence[int]
) -> Array:
    if input_labels is None:
        return as_array(np.full(shape, FOREGROUND, np.int32), "input_labels")
    labels = as_array(input_labels, "input_labels")
    without_an_axis_of_one = [
        shape[:axis] + shape[axis + 1 :] for axis in (1, 2) if shape[axis] == 1
    ]
    if labels.shape not in (shape, *without_an_axis_of_one):
        raise ValueError(
            f"input_labels has shape {labels.shape}, but must be {shape}: one a point."
        )
    if inspected(lambda given: ~jnp.isin(given, np.array(known)).all(), labels):
        *first, last = (f"{label} ({_MEANINGS[label]})" for label in known)
        raise ValueError(
            f"input_labels may hold only {', '.join(first)} and {last}, but holds "
            f"{np.unique(labels).tolist()}."
        )
    if is_traced(labels):
        labels = zero_where_bad(labels, ~jnp.isin(labels, np.array(known)))
    return labels.reshape(shape).astype(jnp.int32)


def pad_prompts(
    points: Sequence[Sequence[ArrayLike]] | None = None,
    labels: Sequence[Sequence[ArrayLike]] | None = None,
    boxes: Sequence[Sequence[ArrayLike | None]] | None = None,
) -> dict[str, np.ndarray]:
    """Ragged prompts as `input_points`, `input_labels` and `input_boxes`, padded with -10.

    Args:
        points: For each image, for each of its prompts, a list of (x, y), which may be empty.
        labels: Nested alike. By default every point is foreground.
        boxes: For each image, for each of its prompts, (left, top, right, bottom) or None.
    """
    images = [*(points or ()), *(boxes or ())]
    if not images or (points and boxes and len(points) != len(boxes)):
        raise ValueError("Give points, boxes or both, with one entry for each image.")
    count = max(map(len, images))
    padded: dict[str, np.ndarray] = {}
    if points:
        arrays = [[np.atleast_1d(prompt) for prompt in prompts] for prompts in points]
        most = max(len(prompt) for prompts in arrays for prompt in prompts)
        coordinates = np.full((len(points), count, max(most, 1), 2), PADDING, np.float32)
        kinds = np.full(coordinates.shape[:3], PADDING, np.int32)
        for image, prompts in enumerate(arrays):
            for number, prompt in enumerate(prompts):
                size = len(prompt)
                given = [FOREGROUND] * size if labels is None else labels[image][number]
                if np.size(given) != size or (size and prompt.shape[1:] != (2,)):
                    raise ValueError(
                        f"Prompt {number} of image {image} has points of shape {prompt.shape} "
                        f"and {np.size(given)} labels. Give a list of (x, y), and one label for "
                        "each."
                    )
                coordinates[image, number, :size] = prompt.reshape(-1, 2)
                kinds[image, number, :size] = given
        padded |= {"input_points": coordinates, "input_labels": kinds}
    if boxes:
        corners = padded["input_boxes"] = np.full((len(boxes), count, 4), PADDING, np.float32)
        for image, of_image in enumerate(boxes):
            for number, box in enumerate(of_image):
                if box is not None and np.shape(box) != (4,):
                    raise ValueError(f"A box is (left, top, right, bottom), not {box!r}.")
                corners[image, number] = PADDING if box is None else box
    return padded
