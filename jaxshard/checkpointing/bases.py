"""Frozen weights, which steps share instead of storing them again.

They lie in *bases*, folders beside the steps that never change once they are written.
"""

from collections.abc import Mapping

import numpy as np

from jaxshard.checkpointing.steps import StoredStep
from jaxshard.checkpointing.storage import CheckpointStorage
from jaxshard.core.errors import DamagedError
from jaxshard.io.formats.arrays_format import Share
from jaxshard.sharding.processes import ProcessGroup

_NEGLIGIBLE = 0.1  # of a step's size; so little is not worth a step that cannot stand alone


def already_stored(
    team: ProcessGroup,
    shelf: CheckpointStorage,
    earlier: int | None,
    shares: Mapping[str, Share],
    frozen: list[str],
) -> dict[str, str]:
    """The base of each frozen tensor that the `earlier` step has there, with the same bits.

    Reading the bases finds both a weight that has changed and a base that has been damaged.
    """
    if earlier is None or not frozen:
        return {}
    bases: dict[str, str] = {}

    def changed() -> list[str]:
        try:
            stored = StoredStep.open(shelf, earlier)
        except DamagedError:
            return frozen
        bases.update(stored.bases)
        return [name for name in frozen if not _is_in_base(shares[name], stored)]

    anywhere = set().union(*team.each(changed))
    return {name: bases[name] for name in frozen if name not in anywhere}


def worth_a_base(shares: Mapping[str, Share], new: list[str], frozen: list[str]) -> list[str]:
    """The frozen ones of the tensors that are yet to be written, unless they amount to little."""
    chosen = sorted({*new} & {*frozen})
    size, total = (sum(shares[name].tensor.nbytes for name in each) for each in (chosen, new))
    return chosen if size > _NEGLIGIBLE * total else []


def _is_in_base(share: Share, step: StoredStep) -> bool:
    if share.name not in step.bases:
        return False
    ours, stored = share.tensor, step.tensors[share.name]
    try:
        return (ours.shape, ours.dtype) == (stored.shape, stored.dtype) and all(
            np.array_equal(_bits(ours.read_region(region)), _bits(stored.read_region(region)))
            for region in share.regions
        )
    except DamagedError:
        return False


def _bits(values: np.ndarray) -> np.ndarray:
    """As numbers, 0.0 would equal -0.0, and NaN nothing."""
    return values.view(f"u{min(values.itemsize, 8)}")
