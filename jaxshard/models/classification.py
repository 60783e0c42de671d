"""The labels and losses of classifiers."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxshard.core.annotations import Config
from jaxshard.core.arrays import as_array
from jaxshard.layers.embedding import IGNORED, checked_ids
from jaxshard.layers.outputs import loss_fields

SINGLE_LABEL, MULTI_LABEL = "single_label_classification", "multi_label_classification"
REGRESSION = "regression"


def sequence_labels(labels: ArrayLike, rows: int, config: Config) -> tuple[jax.Array, str]:
    """One label or target vector for each row, and the problem type: the config's, or inferred."""
    labels, classes = as_array(labels, "labels"), config.num_labels
    whole = jnp.issubdtype(labels.dtype, jnp.integer)
    inferred = REGRESSION if classes == 1 else SINGLE_LABEL if whole else MULTI_LABEL
    problem = config.problem_type or inferred
    if problem not in (SINGLE_LABEL, MULTI_LABEL, REGRESSION):
        raise ValueError(
            f"Unknown problem_type {problem!r}. Use {SINGLE_LABEL}, {MULTI_LABEL} or {REGRESSION}."
        )
    width = 1 if problem == SINGLE_LABEL else classes
    if labels.shape != (rows, width) and (width, labels.shape) != (1, (rows,)):
        expected = (rows,) if width == 1 else (rows, width)
        raise ValueError(
            f"labels has shape {labels.shape}, but {problem} with num_labels={classes} needs "
            f"{expected}. For another task, load the model with another problem_type."
        )
    if problem == SINGLE_LABEL:
        labels = checked_ids(labels, classes, "labels", "the classifier", ignorable=True)
        return labels.reshape(rows), problem
    return labels.reshape(rows, width).astype(jnp.float32), problem


def classification_loss(logits: jax.Array, labels: jax.Array, problem: str) -> dict[str, Any]:
    if problem == SINGLE_LABEL:
        return class_loss(logits, labels)
    loss = optax.squared_error if problem == REGRESSION else optax.sigmoid_binary_cross_entropy
    return loss_fields(loss(logits.astype(jnp.float32), labels).sum(), labels.size)


def class_loss(logits: jax.Array, labels: jax.Array) -> dict[str, Any]:
    """Cross-entropy over few classes. A label that is no class, nor -100, gives NaN."""
    counted, classes = labels != IGNORED, logits.shape[-1]
    losses = optax.softmax_cross_entropy(
        logits.astype(jnp.float32), jax.nn.one_hot(labels, classes)
    )
    poison = jnp.where(counted & ((labels < 0) | (labels >= classes)), jnp.nan, 1)
    return loss_fields((losses * poison).sum(), counted.sum())
