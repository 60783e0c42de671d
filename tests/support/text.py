"""A tiny language model with a tokenizer, and a text for it."""

import string

import transformers

import jaxshard as js
from tests.support import tiny


def language_model_folder(parent, encoding="utf-8"):
    folder, text = parent / "model", parent / "text.txt"
    text.write_text("the mesh has axes\r\n" * 20, encoding)
    symbols = ["<unused>", "<start>", "<|endoftext|>", "Ġ", "Ċ", *string.ascii_letters]
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    js.save_pretrained(tiny(config={"n_positions": 64}), folder)
    return folder, text
