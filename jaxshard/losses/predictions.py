"""`token_stats` and `token_kl`, which read an output's hidden states and head, not its logits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree

from jaxshard.core.arrays import BatchEntry
from jaxshard.core.padding import pad_axis, round_up
from jaxshard.core.trees import inspected, is_traced, jit_arrays
from jaxshard.layers.embedding import IGNORED, VocabParallelEmbedding
from jaxshard.layers.outputs import Output
from jaxshard.losses.chunks import Operands, Tiling
from jaxshard.losses.distributions import TokenStats, divergence, statistics
from jaxshard.sharding.layout import Layout, MeshAxes

_FROM_THE_HEAD = ("loss", "loss_sum", "token_log_probs", "predictions")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Predictions(BatchEntry):
    """What `token_stats` and `token_kl` need of an output. Unlike one, it survives jit whole."""

    token_log_probs: Float[Array, "batch labels"]
    hidden: Float[Array, "batch length features"]  # from `head.head_inputs`
    targets: Int[Array, "batch length"]  # as the loss got them
    head: VocabParallelEmbedding
    layout: Layout = dataclasses.field(metadata={"static": True})
    shift: bool = dataclasses.field(metadata={"static": True})
    # Each label's index in `targets` plus 1, or 0 if it has none. None if labels are the targets.
    places: Int[Array, "batch labels"] | None = None
    # If there are any, the head's arrays have a leading axis of replicas over these mesh axes.
    replica_axes: MeshAxes = dataclasses.field(default=(), metadata={"static": True})

    def token_stats(self, temperature: ArrayLike = 1.0) -> TokenStats:
        """The same as the output's `token_stats`."""
        check_not_donated(self.head, "token_stats")
        return _token_stats(self, _checked_temperature(temperature))

    def rearranged(self, move: Callable[[Array], Array]) -> Self:
        """Realigns the results with the user's labels. `move` shifts values and fills in zeros."""
        places = _one_based_index(self.targets) if self.places is None else self.places
        moved = move(self.token_log_probs)
        return dataclasses.replace(self, token_log_probs=moved, places=move(places))

    def joined(self, join_rows: Callable[[Array], PyTree], layout: Layout, axes: MeshAxes) -> Self:
        """Concatenates the replicas' rows. Each replica keeps its head, for its own gradient."""
        names = ("token_log_probs", "hidden", "targets", "places")
        rows = {name: jax.tree.map(join_rows, getattr(self, name)) for name in names}
        return dataclasses.replace(self, **rows, layout=layout, replica_axes=axes)


class ScoredOutput(Output, BatchEntry):
    """The base of outputs that have `token_log_probs`."""

    # Not part of the pytree, or jit would return a copy of the head.
    predictions: Predictions | None = dataclasses.field(
        default=None, repr=False, metadata={"dropped": True}
    )

    def __setattr__(self, name: str, value: object) -> None:
        """The loss comes from the head, so after new logits are set, reading it raises."""
        fields = vars(self)
        if name == "logits" and value is not None and fields.get(name) is not None:
            stale = [field for field in _FROM_THE_HEAD if fields.get(field) is not None]
            fields.update({field: functools.partial(_refuse_stale, field) for field in stale})
        super().__setattr__(name, value)

    def token_stats(self, temperature: ArrayLike = 1.0) -> TokenStats:
        """Each label's log-probability and three more figures, without the logits being held."""
        return _predictions_of(self, "token_stats").token_stats(temperature)

    def in_batch(self) -> Predictions:
        return _predictions_of(self, "An output in a batch")


def _refuse_stale(name: str) -> NoReturn:
    raise ValueError(
        f"This output's logits were replaced, but its {name} comes from the model's head and "
        "would not match them. Override the model's logit_transform, which reaches the loss and "
        "generate too, or return a new output with a loss of your own."
    )


def token_kl(
    p_output: ScoredOutput | Predictions,
    q_output: ScoredOutput | Predictions,
    temperature: ArrayLike = 1.0,
) -> Float[Array, "batch length"]:
    """KL(p ‖ q) of what two language models predict for each label, without the logits being held.

    It is aligned like `token_log_probs`, 0 where either has no target, and differentiable in both.

    Args:
        p_output: The output of a call with `labels`, or its `predictions`.
        q_output: Another, for labels of the same shape and a vocabulary of the same size.
        temperature: Divides both models' logits. The result is not multiplied by its square.
    """
    p, q = (_predictions_of(output, "token_kl") for output in (p_output, q_output))
    if (sizes := (p.head.num_embeddings, q.head.num_embeddings))[0] != sizes[1]:
        raise ValueError(
            f"token_kl compares token by token, but the vocabularies have {sizes[0]} and "
            f"{sizes[1]} entries. If the models share a tokenizer and differ only in spare rows, "
            f"call js.resize_token_embeddings(model, {min(sizes)}) on the larger."
        )
    if p.token_log_probs.shape != q.token_log_probs.shape:
        raise ValueError(
            f"token_kl got outputs for labels of shapes {p.token_log_probs.shape} and "
            f"{q.token_log_probs.shape}. Give both models the same labels. For a loss_fn, put the "
            "other output in batch['extra'], where it is cut into microbatches too."
        )
    for side in (p, q):
        check_not_donated(side.head, "token_kl")
    return _token_kl(p, q, _checked_temperature(temperature))


def check_not_donated(head: VocabParallelEmbedding, what: str) -> None:
    """Raises if a step has deleted the weights from which an output is to compute `what`."""
    arrays = (leaf for leaf in jax.tree.leaves(head) if isinstance(leaf, jax.Array))
    if any(not is_traced(array) and array.is_deleted() for array in arrays):
        raise ValueError(
            f"An output computes its {what} from the head's weights, and a step has since donated "
            "those. Read them before the step, or call the model again."
        )


def _predictions_of(output: object, reader: str) -> Predictions:
    if isinstance(output, Predictions):
        return output
    if isinstance(output, ScoredOutput) and output.predictions is not None:
        return output.predictions
    if getattr(output, "token_log_probs", None) is None:
        raise ValueError(
            f"{reader} needs a language model's output for a call with labels, but got a "
            f"{type(output).__name__} with no token_log_probs. Pass labels to the model."
        )
    raise ValueError(
        f"{reader} needs the model's head, which an output leaves behind when it passes through "
        "jit or jax.tree.map. Use the output in the function that calls the model, or pass "
        "output.predictions in its place."
    )


def _checked_temperature(temperature: ArrayLike) -> Array | np.ndarray:
    """Returns it as an array, so that another value compiles nothing."""
    value = temperature if isinstance(temperature, jax.Array) else np.asarray(temperature)
    is_number = any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.integer, jnp.floating))
    if value.ndim or not is_number or inspected(lambda t: (t > 0) & (t < np.inf), value) is False:
        raise ValueError(f"temperature={temperature!r}: give one positive, finite number.")
    return value.astype(np.float32)


@jit_arrays
@jax.named_scope("token_stats")
def _token_stats(of: Predictions, temperature: Array | np.ndarray) -> TokenStats:
    tiling, targets = _tiling(of, of), _shifted_targets(of)
    head = _operands(of, of.hidden, of)
    padded = pad_axis(targets, 1, head.hidden.shape[1], constant_values=IGNORED)
    stats = statistics(tiling, head, _scale(temperature), padded)
    return TokenStats(*(_at_labels(of, _weighted(x, tiling.weights(targets))) for x in stats))


@jit_arrays
@jax.named_scope("token_kl")
def _token_kl(p: Predictions, q: Predictions, temperature: Array | np.ndarray) -> Array:
    # The tiling follows the side that has replicas, or else a mesh.
    lead = max(q, p, key=lambda side: (len(side.replica_axes), side.layout.mesh is not None))
    tiling, aligned = (
        _tiling(lead, p, q),
        p.places is None and q.places is None and p.shift == q.shift,
    )
    heads, weights = [], []
    for side in (p, q):
        hidden, weight = side.hidden, tiling.weights(_shifted_targets(side))
        if not aligned:  # the two may predict a label from different positions
            positions = jnp.maximum(_at_labels(side, _one_based_index(side.targets)) - 1, 0)
            hidden = jax.vmap(lambda row, at: row.at[at].get(mode="promise_in_bounds"))(
                hidden, positions
            )
            weight = _at_labels(side, weight)
        heads.append(_operands(side, hidden, lead))
        weights.append(weight)
    kl = _weighted(divergence(tiling, heads, _scale(temperature)), weights[0] * weights[1])
    return _at_labels(p, kl) if aligned else kl


def _tiling(of: Predictions, *read: Predictions) -> Tiling:
    """The tiling of the heads of `read`, on the mesh of `of`."""
    replica_rows = len(of.hidden) // of.layout.count(of.replica_axes)
    within = of.layout.without(of.replica_axes).dividing("batch", replica_rows)
    transforms = tuple(side.head.logit_transform for side in read)
    return Tiling(of.layout, of.replica_axes + within, of.head.num_embeddings, transforms)


def _operands(of: Predictions, hidden: Array, lead: Predictions) -> Operands:
    """The hidden states and the table of `of`, padded to fit the layout and head of `lead`."""
    if of.replica_axes:
        table = jax.vmap(lambda head: head.head_table(), spmd_axis_name=of.replica_axes)(of.head)
    else:
        table = of.head.head_table()[None]
    rows = lead.head.embedding.shape[-2]
    length = round_up(hidden.shape[1], lead.layout.size("length"))
    return Operands(pad_axis(hidden, 1, length), pad_axis(table[:, :rows], 1, rows))


def _scale(temperature: Array | np.ndarray) -> Array:
    """Under jit, where nothing can raise, a bad temperature gives NaN."""
    return jnp.where(temperature > 0, 1 / temperature, jnp.nan)


def _weighted(values: Array, weights: Array) -> Array:
    return jnp.where(weights == 0, 0, values[:, : weights.shape[1]] * weights)


def _one_based_index(like: Array) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, like.shape, 1) + 1


def _shifted_targets(of: Predictions) -> Array:
    """The target that each position predicts."""
    return pad_axis(of.targets[:, int(of.shift) :], 1, of.targets.shape[1], constant_values=IGNORED)


def _at_labels(of: Predictions, by_position: Array) -> Array:
    """Moves values from the positions that predict, to the places of the labels predicted."""
    values = jnp.pad(by_position, ((0, 0), (int(of.shift), 0)))[:, : by_position.shape[1]]
    if of.places is None:
        return values
    return jnp.where(of.places > 0, jnp.take_along_axis(values, of.places - 1, 1, mode="clip"), 0)
