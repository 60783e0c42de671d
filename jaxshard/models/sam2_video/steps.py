"""The compiled programs that a tracker runs. None of them depends on the frame's number."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.core.images.pixels import resize_bytes
from jaxshard.core.trees import arrays_and_rest
from jaxshard.layers.products import traits
from jaxshard.models.sam.preprocessing import FILTERS, Preprocessing
from jaxshard.models.sam.prompts import Prompts
from jaxshard.models.sam2_video.bank import Entry, Recalled, bucket
from jaxshard.models.sam2_video.memory_attention import EMPTY, Memory
from jaxshard.models.sam2_video.model import Levels, Sam2VideoModel, Tracked

_OBJECTS_ON_A_DEVICE = 8  # in one program; more run one batch after another
_MEMORY_DTYPE = jnp.bfloat16  # which the memory encoder has rounded to
Unflatten = Callable[[], Sam2VideoModel]


class Steps:
    """Runs a model on one frame at a time. Nothing here waits for the device.

    The model is flattened once, since doing so at each frame would outlast a GPU's work on it.
    """

    def __init__(self, model: Sam2VideoModel, preprocessing: Preprocessing, span: int) -> None:
        self.weights, rest = arrays_and_rest(model)
        self._model = jax.tree_util.Partial(_canonical(rest), self.weights)
        self._preprocessing, self._span = preprocessing, np.float32(span)
        self._shards = model.layout.size("batch")
        # A CPU gains nothing from a batch, and would pay for its padding and its memory.
        on_each = 1 if traits(model.layout).slow_to_allocate else _OBJECTS_ON_A_DEVICE
        self._batch = self._shards * on_each

    def encode(self, image: np.ndarray, factor: float) -> Levels:
        """The features of an 8-bit frame, whose values `factor` rescales."""
        settings = self._preprocessing
        scaling = (np.asarray(x, np.float32) for x in (factor, settings.mean, settings.std))
        pixels = _pixels(image, *scaling, settings.side, FILTERS[settings.resample])
        return _encode(self._model, pixels)

    def track(
        self, levels: Levels, objects: Sequence[Recalled], prompts: Prompts | None = None
    ) -> list[Entry]:
        """Finds objects by what they recall. `prompts` corrects a single object."""
        found = []
        for start in range(0, len(objects), self._batch):
            batch = objects[start : start + self._batch]
            rows = self._shards * bucket(-(-len(batch) // self._shards))
            memory = self._memory(batch, 1 if prompts else rows)
            found += _track(self._model, levels, memory, prompts or Prompts())[: len(batch)]
        return found

    def prompt(self, levels: Levels, prompts: Prompts) -> Entry:
        """Finds an object by clicks or a box alone."""
        return _track(self._model, levels, None, prompts)[0]

    def adopt(self, levels: Levels, mask: np.ndarray) -> Entry:
        """Takes a mask at the model's image size as the answer."""
        return _adopt(self._model, levels, mask)[0]

    def _memory(self, objects: Sequence[Recalled], rows: int) -> Memory:
        """A `Memory` whose features and pointers are nested lists, for the device to stack."""
        filler, slots = (EMPTY, objects[0].memories[0][1]), np.max([x.slots for x in objects], 0)

        def table(filled: list[list[tuple[int, Entry]]], width: int, part: str) -> tuple:
            filled += [[]] * (rows - len(filled))
            full = [row + [filler] * (width - len(row)) for row in filled]
            arrays = [[getattr(entry, part) for _, entry in row] for row in full]
            return arrays, np.array([[age for age, _ in row] for row in full], np.int32)

        memories = table([each.memories for each in objects], slots[0], "features")
        pointers = table([each.pointers for each in objects], slots[1], "pointer")
        return Memory._make((*memories, *pointers, self._span))


@functools.lru_cache(8)
def _canonical(structure: Callable) -> Callable:
    """One object for all equal structures, which jit then need not compare at each call."""
    return structure


@functools.partial(jax.jit, static_argnums=(4, 5))
def _pixels(
    image: jax.Array, factor: jax.Array, mean: jax.Array, std: jax.Array, side: int, method: str
) -> jax.Array:
    resized = resize_bytes(image, (side, side), method)[None]
    return (resized * factor - mean[None, None, None]) / std[None, None, None]


@jax.jit
def _encode(unflatten: Unflatten, pixels: jax.Array) -> Levels:
    model = unflatten()
    return tuple(map(model.layout.pin, model.encode_frames(pixels)[0]))


@jax.jit
def _track(
    unflatten: Unflatten, levels: Levels, memory: Memory | None, prompts: Prompts
) -> list[Entry]:
    model = unflatten()

    def stacked(table: jax.Array) -> jax.Array:
        whole = model.layout.pin(jnp.stack([model.layout.pin(jnp.stack(row)) for row in table]))
        return model.layout.constrain(whole, "batch")  # a slice, since each device has it all

    if memory is not None:
        memory = memory._replace(
            features=stacked(memory.features), pointers=stacked(memory.pointers)
        )
        copies = (level.repeat(len(memory.ages), 0) for level in levels)
        levels = tuple(model.layout.constrain(copy, "batch") for copy in copies)
    return _entries(model, model.track(levels, memory, prompts))


@jax.jit
def _adopt(unflatten: Unflatten, levels: Levels, mask: jax.Array) -> list[Entry]:
    model = unflatten()
    return _entries(model, model.adopt_masks(levels, mask[None]))


def _entries(model: Sam2VideoModel, found: Tracked) -> list[Entry]:
    """An entry for each object, on every device, so that objects can be batched in any way."""
    parts = found.pointer, found.features.astype(_MEMORY_DTYPE), found.logits, found.object_score
    rows = zip(*(jnp.unstack(model.layout.pin(part)) for part in parts), strict=True)
    return [Entry(*map(model.layout.pin, row)) for row in rows]


@functools.partial(jax.jit, static_argnums=1)
def enlarged(logits: jax.Array, size: tuple[int, int]) -> jax.Array:
    """One object's mask at the frame's size."""
    return jax.image.resize(logits, size, "linear", antialias=False) > 0
