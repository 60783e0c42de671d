"""A made-up batch for any model, for checking it or for compiling its train step."""

from typing import Any

import numpy as np

from jaxshard.layers.images import pair
from jaxshard.models.decoder_heads import SequenceClassifier, TokenClassifier
from jaxshard.models.registry import architecture_of


def sample_batch(model: Any, rows: int, length: int) -> dict[str, np.ndarray]:
    """A call's arguments, with labels if the model has a loss that needs them.

    Its arrays are views of one row, so a batch of any size takes no memory.
    """
    row = _sample_row(model, length, np.random.default_rng(0))
    return {name: np.broadcast_to(array, (rows, *array.shape)) for name, array in row.items()}


def _sample_row(model: Any, length: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    config, name = model.config, architecture_of(model)

    def floats(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    def tokens(text: Any, count: int = length) -> np.ndarray:
        # Clear of both ends of the vocabulary, where special tokens lie.
        return random.integers(text.vocab_size // 8, text.vocab_size // 2, count, np.int32)

    row, vision = {}, getattr(config, "vision_config", config)
    if hasattr(vision, "image_size"):
        row["pixel_values"] = floats(getattr(vision, "num_channels", 3), *pair(vision.image_size))
    if name == "SamModel":
        side = 4 * (vision.image_size // vision.patch_size)
        row["input_points"] = random.uniform(0, vision.image_size, (1, 2, 2)).astype(np.float32)
        row["input_labels"] = np.ones((1, 2), np.int32)
        row["labels"] = (floats(1, side, side) > 0).astype(np.float32)
    elif name in ("SiglipModel", "SiglipTextModel"):
        text = getattr(config, "text_config", config)
        row["input_ids"] = tokens(text, text.max_position_embeddings)
    elif name == "SiglipForImageClassification":
        row["labels"] = np.zeros((), np.int32)
    elif name == "Blip2QFormerModel":
        row["query_embeds"] = floats(length, config.hidden_size)
        row["encoder_hidden_states"] = floats(length, config.encoder_hidden_size)
    elif config.model_type == "blip-2":
        text = tokens(getattr(config, model.text_config_name))
        placeholders = [config.image_token_index] * config.num_query_tokens
        row["input_ids"] = (
            text if None in placeholders else np.hstack([placeholders, text], dtype="i")
        )
        row["attention_mask"] = np.ones_like(row["input_ids"])
        row |= {"labels": text} if hasattr(model, "language_model") else {}
    elif "pixel_values" not in row:
        row["input_ids"] = tokens(config)
        if isinstance(model, SequenceClassifier | TokenClassifier):
            row["labels"] = _class_labels(model, length)
        elif hasattr(model, "get_output_embeddings"):
            row["labels"] = row["input_ids"]
    return row


def _class_labels(model: Any, length: int) -> np.ndarray:
    if isinstance(model, TokenClassifier):
        return np.zeros(length, np.int32)
    if model.config.problem_type == "single_label_classification":
        return np.zeros((), np.int32)
    return np.zeros(model.config.num_labels, np.float32)
