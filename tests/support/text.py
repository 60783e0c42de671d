"""A tiny language model with a tokenizer, and a text for it."""

import string

import transformers

import jaxshard as js
from tests.support import VOCAB, tiny


def language_model_folder(parent, encoding="utf-8"):
    folder, text = parent / "model", parent / "text.txt"
    text.write_text("the mesh has axes\r\n\r\nso it goes\r\n\r\n" * 10, encoding)
    symbols = ["<unused>", "<start>", "<|endoftext|>", "Ġ", "Ċ", *string.ascii_letters]
    symbols += [f"{number}" for number in range(VOCAB - len(symbols))]
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    transformers.GPT2Tokenizer(
        vocab=vocabulary,
        merges=[],
        chat_template="Q{{ messages[0].content }}{{ 'A' if add_generation_prompt }}",
    ).save_pretrained(folder)
    js.save_pretrained(tiny(config={"n_positions": 64}), folder)
    return folder, text
