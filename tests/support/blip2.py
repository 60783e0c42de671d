"""BLIP-2's prompts, and the sizes of its published models."""

import numpy as np
import transformers

from tests.support.vision import IMAGE, QUERIES, pixels

CAPTIONS, RETRIEVAL = "Blip2ForConditionalGeneration", "Blip2ForImageTextRetrieval"
INSTRUCTED = "InstructBlipForConditionalGeneration"
LENGTHS = (6, 2, 4, 5)

_OPT = {"model_type": "opt", "hidden_size": 2560, "num_attention_heads": 32, "ffn_dim": 10240}
_OPT |= {"num_hidden_layers": 32, "vocab_size": 50304}
_T5 = {"model_type": "t5", "d_model": 2048, "num_heads": 32, "d_ff": 5120, "num_layers": 24}
_T5 |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


def full_size(name, layers=None):
    """With `layers`, each stack is only so deep: a pair of the Q-Former's counts as one."""
    if name == "itm-vit-g":
        reading = {"use_qformer_text_input": True, "vocab_size": 30523}
        return transformers.Blip2Config(qformer_config=reading, architectures=[RETRIEVAL])
    text, token = (_OPT, 50265) if name == "opt-2.7b" else (_T5, 32100)
    parts = {"text_config": dict(text)}
    if layers:
        parts["text_config"]["num_hidden_layers" if text is _OPT else "num_layers"] = layers
        parts["vision_config"] = {"num_hidden_layers": layers}
        parts["qformer_config"] = {"num_hidden_layers": 2 * layers}
    return transformers.Blip2Config(**parts, image_token_index=token, architectures=[CAPTIONS])


def prompts(side="right", placeholders=QUERIES):
    """Four images and ragged texts. As from the processor, placeholders precede any padding."""
    texts = np.random.default_rng(0).integers(3, IMAGE, (4, 6))
    mask = np.arange(6) < np.array(LENGTHS)[:, None]
    if side == "left":
        texts, mask = (
            np.array([np.roll(*row) for row in zip(a, 6 - np.array(LENGTHS), strict=True)])
            for a in (texts, mask)
        )
    front = ((0, 0), (placeholders, 0))
    return {
        "pixel_values": pixels(4, 8),
        "input_ids": np.pad(texts * mask, front, constant_values=IMAGE),
        "attention_mask": np.pad(mask, front, constant_values=True).astype(int),
    }


def instructed():
    """`prompts`, and instructions of other lengths. One holds the Q-Former's padding token."""
    ids = np.random.default_rng(1).integers(1, 60, (4, 5))
    ids[0, 2] = 0
    mask = np.arange(5) < np.array([[5], [3], [1], [4]])
    return prompts() | {"qformer_input_ids": ids * mask, "qformer_attention_mask": mask.astype(int)}
