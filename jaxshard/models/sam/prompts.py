"""SAM's prompts: checking their shapes, and padding ragged ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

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

    points: Any = None  # [batch, prompts, points, 2], as (x, y)
    labels: Any = None  # [batch, prompts, points]
    boxes: Any = None  # [batch, prompts, 4]; all negative where a prompt has none
    masks: Any = None  # [batch, height, width, 1]

    @property
    def per_image(self) -> int:
        given = self.boxes if self.points is None else self.points
        return 1 if given is None else given.shape[1]

    @property
    def has_box(self) -> Any:
        return (self.boxes >= 0).any(-1)

    def has_point_or_box(self, batch: int) -> jax.Array:
        by_point = self.points is not None and (self.labels != PADDING).any(-1)
        by_box = self.boxes is not None and self.has_box
        return jnp.broadcast_to(by_point | by_box, (batch, self.per_image))

    def real(self, batch: int) -> jax.Array:
        """`[batch, prompts]`: false for a prompt that is only padding."""
        is_bare = self.points is None and self.boxes is None
        is_masked = self.masks is not None and self.per_image == 1
        return self.has_point_or_box(batch) | is_bare | is_masked


def checked_prompts(
    batch: int,
    mask_size: tuple[int, int],
    input_points: Any = None,
    input_labels: Any = None,
    input_boxes: Any = None,
    input_masks: Any = None,
    *,
    known: Sequence[int] = LABELS,
) -> Prompts:
    """Prompts as a processor gives them, for NumPy or for PyTorch, in one form."""
    prompts = Prompts()
    if input_points is not None:
        given = as_array(input_points, "input_points")
        points = given[:, None] if given.ndim == 3 else given
        if points.ndim != 4 or points.shape[::3] != (batch, 2) or not points.size:
            raise ValueError(
                f"input_points has shape {given.shape}, but must be [{batch}, prompts, points, 2], "
                f"or [{batch}, points, 2] for one prompt an image."
            )
        labels = _labels(input_labels, points.shape[:3], known)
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


def _labels(input_labels: Any, shape: tuple[int, ...], known: Sequence[int]) -> Any:
    if input_labels is None:
        return np.full(shape, FOREGROUND, np.int32)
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
    points: Sequence[Any] | None = None,
    labels: Sequence[Any] | None = None,
    boxes: Sequence[Any] | None = None,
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
        most = max(len(prompt) for image in points for prompt in image)
        coordinates = np.full((len(points), count, max(most, 1), 2), PADDING, np.float32)
        kinds = np.full(coordinates.shape[:3], PADDING, np.int32)
        for image, prompts in enumerate(points):
            for number, prompt in enumerate(prompts):
                own = [FOREGROUND] * len(prompt) if labels is None else labels[image][number]
                if len(own) != len(prompt) or (len(prompt) and np.shape(prompt)[1:] != (2,)):
                    raise ValueError(
                        f"Prompt {number} of image {image} has points of shape {np.shape(prompt)} "
                        f"and {len(own)} labels. Give a list of (x, y), and one label for each."
                    )
                coordinates[image, number, : len(own)] = np.reshape(prompt, (-1, 2))
                kinds[image, number, : len(own)] = own
        padded |= {"input_points": coordinates, "input_labels": kinds}
    if boxes:
        corners = padded["input_boxes"] = np.full((len(boxes), count, 4), PADDING, np.float32)
        for image, prompts in enumerate(boxes):
            for number, box in enumerate(prompts):
                if box is not None and np.shape(box) != (4,):
                    raise ValueError(f"A box is (left, top, right, bottom), not {box!r}.")
                corners[image, number] = PADDING if box is None else box
    return padded
