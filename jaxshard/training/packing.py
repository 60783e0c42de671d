"""Packing documents into rows of one length."""

import bisect
from collections.abc import Iterable, Sequence

import numpy as np

from jaxshard.arrays import as_array
from jaxshard.layers.embedding import IGNORED


def pack(
    documents: Iterable[Sequence[int]],
    length: int,
    *,
    labels: Iterable[Sequence[int]] | None = None,
    pad_token_id: int = 0,
    rows_multiple: int = 1,
) -> dict[str, np.ndarray]:
    """Tokenised documents as `input_ids`, `segment_ids` and `labels`, each `[rows, length]`.

    The longest go first, each into the fullest row that has room. One longer than a row is cut
    into several documents, so no token is lost.

    Args:
        labels: For each document, where they are not its tokens; -100 masks a prompt.
        rows_multiple: Adds rows of padding until their number is a multiple of this.
    """
    if length < 2 or rows_multiple < 1:
        raise ValueError(
            f"length={length} must be at least 2, and rows_multiple={rows_multiple} 1."
        )
    documents = list(documents)
    targets = documents if labels is None else list(labels)
    if len(targets) != len(documents):
        raise ValueError(f"There are {len(documents)} documents, but labels for {len(targets)}.")
    pieces = []
    for number, pair in enumerate(zip(documents, targets, strict=True)):
        ids, wanted = (as_array(part, f"Document {number}") for part in pair)
        if ids.ndim != 1 or ids.shape != wanted.shape or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError(
                f"Document {number} is {ids.dtype} of shape {ids.shape}, with labels "
                f"{wanted.shape}. Give a list of token ids for each document, and as many labels."
            )
        pieces += [
            (ids[i : i + length], wanted[i : i + length]) for i in range(0, len(ids), length)
        ]
    if not pieces:
        raise ValueError("There are no tokens to pack.")
    rows: list[list[tuple[np.ndarray, np.ndarray]]] = []
    by_room: list[tuple[int, int]] = []  # (free tokens, row), in order
    for piece in sorted(pieces, key=lambda piece: -len(piece[0])):
        place = bisect.bisect_left(by_room, (len(piece[0]), 0))
        room, row = by_room.pop(place) if place < len(by_room) else (length, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(piece)
        if room > len(piece[0]):
            bisect.insort(by_room, (room - len(piece[0]), row))
    shape = (len(rows) + -len(rows) % rows_multiple, length)
    fillers = {"input_ids": pad_token_id, "segment_ids": 0, "labels": IGNORED}
    packed = {name: np.full(shape, filler, np.int32) for name, filler in fillers.items()}
    for row, held in enumerate(rows):
        start = 0
        for segment, (ids, wanted) in enumerate(held, start=1):
            span = (row, slice(start, start + len(ids)))
            packed["input_ids"][span], packed["labels"][span] = ids, wanted
            packed["segment_ids"][span] = segment
            packed["labels"][row, start] = IGNORED  # nothing predicts a document's first token
            start += len(ids)
    return packed
