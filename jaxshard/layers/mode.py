"""How the model is to be run, as a train step tells the layers inside it."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax


@dataclasses.dataclass(frozen=True)
class RunMode:
    """Choices that change how layers run, and not what they compute.

    Attributes:
        microbatches: How many a stack cuts its rows into, as GPipe does. By default one, or on a
            pipeline as many as keep the stages busy.
        row_groups: The most groups of rows that may go through a stack side by side, so that one's
            collectives hide behind another's products. The rows must be independent.
        counting_flops: The model is traced to count its products, so nothing is tiled, padded
            or recomputed.
        recomputes_mlps: The backward pass runs each MLP again, so one may run in chunks.
        saves_memory: The activations would fill much of the device, so an MLP keeps fewer.
        spends_memory: The device has room to spare, so experts keep their products' inputs.
        share_of_depth: The model has this share of a deeper one's layers, and saves or spends
            memory as that one would. The planner extrapolates from such models.
    """

    microbatches: int | None = None
    row_groups: int = 1
    counting_flops: bool = False
    recomputes_mlps: bool = False
    saves_memory: bool = False
    spends_memory: bool = False
    share_of_depth: float = 1


# A user's own `__call__` may stand between a step and a stack, and would not hand an argument on.
# JAX counts this context among the arguments of every jitted function.
_MODE = jax.make_user_context(RunMode())


def run_mode() -> RunMode:
    """The mode of the call that is being traced."""
    return _MODE.value


@contextlib.contextmanager
def running_with(mode: RunMode) -> Iterator[None]:
    """Applies the mode to the calls inside the block."""
    with _MODE(mode):
        yield
