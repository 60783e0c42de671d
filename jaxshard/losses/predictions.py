"""What a language model predicts, kept as hidden states and a head in place of the logits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxshard.core.arrays import BatchEntry
from jaxshard.core.padding import pad_axis, round_up
from jaxshard.core.trees import inspected, is_traced, jit_arrays
from jaxshard.layers.embedding import IGNORED, VocabParallelEmbedding
from jaxshard.layers.outputs import Output
from jaxshard.losses.chunks import Factors, Plan
from jaxshard.losses.distributions import TokenStats, divergence, statistics
from jaxshard.sharding.layout import Layout, MeshAxes

_FROM_THE_HEAD = ("loss", "loss_sum", "token_log_probs", "predictions")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Predictions(BatchEntry):
    """All that `token_stats` and `token_kl` read. Unlike an output, it passes through jit whole."""

    token_log_probs: Float[Array, "batch labels"]
    hidden: Float[Array, "batch length features"]  # from `head.head_inputs`
    targets: Int[Array, "batch length"]  # as the loss got them
    head: VocabParallelEmbedding
    layout: Layout = dataclasses.field(metadata={"static": True})
    shift: bool = dataclasses.field(metadata={"static": True})
    # Each label's place among the targets, from 1, or 0 for none. None if they are the same.
    places: Int[Array, "batch labels"] | None = None
    # The head has a first axis for the replicas over these.
    replica_axes: MeshAxes = dataclasses.field(default=(), metadata={"static": True})

    def token_stats(self, temperature: ArrayLike = 1.0) -> TokenStats:
        """As an output's."""
        check_not_donated(self.head, "token_stats")
        return _token_stats(self, _checked_temperature(temperature))

    def rearranged(self, move: Callable[[Array], Array]) -> Self:
        """For labels that lie elsewhere. `move` takes values there, and fills in with zeros."""
        places = _numbered(self.targets) if self.places is None else self.places
        moved = move(self.token_log_probs)
        return dataclasses.replace(self, token_log_probs=moved, places=move(places))

    def joined(self, join_rows: Callable[[Any], Any], layout: Layout, axes: MeshAxes) -> Self:
        """One from those of the replicas over `axes`. Each keeps its head, for its own gradient."""
        rows = jax.tree.map(join_rows, dataclasses.replace(self, head=None))  # type: ignore[arg-type]
        return dataclasses.replace(rows, head=self.head, layout=layout, replica_axes=axes)


class ScoredOutput(Output, BatchEntry):
    """The base of outputs that have `token_log_probs`."""

    # No part of the pytree, or jit would return a copy of the head.
    predictions: Any = dataclasses.field(default=None, repr=False, metadata={"dropped": True})

    def __setattr__(self, name: str, value: object) -> None:
        """The loss comes from the head, so after new logits are set, reading it raises."""
        fields = vars(self)
        if name == "logits" and value is not None and fields.get(name) is not None:
            stale = [each for each in _FROM_THE_HEAD if fields.get(each) is not None]
            fields.update({each: functools.partial(_refuse_stale, each) for each in stale})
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
    for each in (p, q):
        check_not_donated(each.head, "token_kl")
    return _token_kl(p, q, _checked_temperature(temperature))


def check_not_donated(head: VocabParallelEmbedding, what: str) -> None:
    arrays = (leaf for leaf in jax.tree.leaves(head) if isinstance(leaf, jax.Array))
    if any(not is_traced(array) and array.is_deleted() for array in arrays):
        raise ValueError(
            f"An output computes its {what} from the head's weights, and a step has since donated "
            "those. Read them before the step, or call the model again."
        )


def _predictions_of(output: Any, reader: str) -> Predictions:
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


def _checked_temperature(temperature: Any) -> Any:
    """As an array, so that another value compiles nothing."""
    value = temperature if isinstance(temperature, jax.Array) else np.asarray(temperature)
    is_number = any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.integer, jnp.floating))
    if value.ndim or not is_number or inspected(lambda t: (t > 0) & (t < np.inf), value) is False:
        raise ValueError(f"temperature={temperature!r}: give one positive, finite number.")
    return value.astype(np.float32)


@jit_arrays
@jax.named_scope("token_stats")
def _token_stats(of: Predictions, temperature: Array) -> TokenStats:
    plan, targets = _plan(of, of), _by_position(of)
    head = _factors(of, of.hidden, of)
    padded = pad_axis(targets, 1, head.hidden.shape[1], constant_values=IGNORED)
    stats = statistics(plan, head, _scale(temperature), padded)
    return TokenStats(*(_by_label(of, _counted(each, plan.weights(targets))) for each in stats))


@jit_arrays
@jax.named_scope("token_kl")
def _token_kl(p: Predictions, q: Predictions, temperature: Array) -> Array:
    lead = max(q, p, key=lambda each: (len(each.replica_axes), each.layout.mesh is not None))
    plan, in_step = _plan(lead, p, q), p.places is None and q.places is None and p.shift == q.shift
    heads, weights = [], []
    for each in (p, q):
        hidden, weight = each.hidden, plan.weights(_by_position(each))
        if not in_step:  # the two may predict a label from different positions
            positions = jnp.maximum(_by_label(each, _numbered(each.targets)) - 1, 0)
            hidden = jax.vmap(lambda row, at: row.at[at].get(mode="promise_in_bounds"))(
                hidden, positions
            )
            weight = _by_label(each, weight)
        heads.append(_factors(each, hidden, lead))
        weights.append(weight)
    kl = _counted(divergence(plan, heads, _scale(temperature)), weights[0] * weights[1])
    return _by_label(p, kl) if in_step else kl


def _plan(of: Predictions, *read: Predictions) -> Plan:
    """How to go through the heads of `read` on the mesh of `of`."""
    own_rows = len(of.hidden) // of.layout.count(of.replica_axes)
    within = of.layout.without(of.replica_axes).dividing("batch", own_rows)
    transforms = tuple(each.head.logit_transform for each in read)
    return Plan(of.layout, of.replica_axes + within, of.head.num_embeddings, transforms)


def _factors(of: Predictions, hidden: Array, lead: Predictions) -> Factors:
    """Padded as `lead`'s layout and head need it."""
    if of.replica_axes:
        table = jax.vmap(lambda head: head.head_table(), spmd_axis_name=of.replica_axes)(of.head)
    else:
        table = of.head.head_table()[None]
    rows = lead.head.embedding.shape[-2]
    length = round_up(hidden.shape[1], lead.layout.size("length"))
    return Factors(pad_axis(hidden, 1, length), pad_axis(table[:, :rows], 1, rows))


def _scale(temperature: Array) -> Array:
    """Under jit, where nothing can raise, a bad temperature gives NaN."""
    return jnp.where(temperature > 0, 1 / temperature, jnp.nan)


def _counted(values: Array, weights: Array) -> Array:
    return jnp.where(weights == 0, 0, values[:, : weights.shape[1]] * weights)


def _numbered(like: Array) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, like.shape, 1) + 1


def _by_position(of: Predictions) -> Array:
    """The target that each position predicts."""
    return pad_axis(of.targets[:, int(of.shift) :], 1, of.targets.shape[1], constant_values=IGNORED)


def _by_label(of: Predictions, by_position: Array) -> Array:
    values = jnp.pad(by_position, ((0, 0), (int(of.shift), 0)))[:, : by_position.shape[1]]
    if of.places is None:
        return values
    return jnp.where(of.places > 0, jnp.take_along_axis(values, of.places - 1, 1, mode="clip"), 0)
