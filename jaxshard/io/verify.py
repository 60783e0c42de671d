"""Comparing a checkpoint's outputs with PyTorch's, layer by layer."""

import copy
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxshard.io.convert import export
from jaxshard.io.formats import weight_files
from jaxshard.io.formats.pytorch_format import import_torch
from jaxshard.io.load import from_pretrained
from jaxshard.io.source import Source
from jaxshard.models.registry import architecture_of
from jaxshard.models.samples import sample_batch

_LENGTH = 12
_FIRST = (
    "vision",
    "qformer",
    "encoder",
    "text_model",
    "language_model",
    "decoder",
    "hidden_states",
)
_NOT_COMPARED = ("loss", "cache", "past_key_values")


class Difference(NamedTuple):
    place: str
    error: float  # in relative norm


def verify(
    source: str, reference: str | None, mesh: Any, dtype: Any, ignore_tensors: Sequence[str] = ()
) -> list[Difference]:
    """The error at each layer and output, in the order in which they are computed.

    PyTorch runs `reference`, by default the source itself, in float32.
    """
    torch = import_torch("verify")
    found = Source.find(source)
    model = from_pretrained(
        found, mesh=mesh, param_dtype="float32", dtype=dtype, ignore_tensors=ignore_tensors
    )
    batch = sample_batch(model, 1, _LENGTH)
    if "labels" in batch and not getattr(model.text_part().config, "is_encoder_decoder", False):
        del batch["labels"]
    with jax.default_matmul_precision("highest"):
        ours = dict(_arrays(model(**batch, output_hidden_states=True), ""))
    architecture = architecture_of(model)
    del model
    original = found if reference is None else Source.find(reference)
    theirs = _in_pytorch(original, architecture, ignore_tensors)
    if getattr(theirs.config, "image_token_index", 0) is None:
        batch = _with_placeholders(theirs, batch)
    tensors = {name: torch.tensor(array) for name, array in batch.items()}
    tensors = {name: t if t.is_floating_point() else t.long() for name, t in tensors.items()}
    with torch.no_grad():
        expected = dict(_arrays(theirs(**tensors, output_hidden_states=True), ""))
    return [
        Difference(name, _error(ours[name], expected[name])) for name in ours if name in expected
    ]


def _in_pytorch(found: Source, architecture: str, ignore_tensors: Sequence[str]) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder: Any = found.folder
        found.tensors  # noqa: B018 (fetches them)
        usual = found.is_standard and any((folder / n).exists() for n in weight_files.STANDARD)
        if ignore_tensors or not usual:
            export(found, folder := scratch, dtype="float32", ignore_tensors=ignore_tensors)
        model = getattr(transformers, architecture).from_pretrained(
            folder, dtype="float32", attn_implementation="eager"
        )
        model = copy.deepcopy(model) if folder is scratch else model  # it may map the files
    for part in model.modules():  # not every model hands the argument on to its towers
        if isinstance(part, transformers.PreTrainedModel):
            part.config.output_hidden_states = True
    return model.eval()


def _with_placeholders(theirs: Any, batch: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 drops the image from a prompt that has none. Token 0 is in no sample."""
    if not hasattr(theirs, "language_model"):
        return batch
    theirs.config.image_token_index = 0
    ids = np.pad(batch["input_ids"], ((0, 0), (theirs.config.num_query_tokens, 0)))
    return batch | {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def _arrays(output: Any, prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    def order(name: str) -> tuple[int, bool]:
        rank = next((n for n, start in enumerate(_FIRST) if name.startswith(start)), len(_FIRST))
        return rank, not name.endswith("hidden_states")

    for name in sorted(output.keys(), key=order):
        value = output[name]
        if name.endswith("hidden_states"):
            tower = prefix + name.removesuffix("hidden_states").replace("_", " ")
            for number, hidden in enumerate(value):
                yield tower + (f"layer {number - 1}" if number else "embeddings"), _numpy(hidden)
        elif hasattr(value, "keys"):
            yield from _arrays(value, f"{prefix}{name.rpartition('_')[0].replace('_', ' ')} ")
        elif hasattr(value, "shape") and name not in _NOT_COMPARED:
            yield prefix + name, _numpy(value)


def _numpy(array: Any) -> np.ndarray:
    return np.asarray(array.numpy() if hasattr(array, "numpy") else array, np.float32)


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    if found.shape != expected.shape:
        return float("inf")
    difference, size = (float(np.linalg.norm(a.astype("d"))) for a in (found - expected, expected))
    return difference / max(size, 1e-30)
