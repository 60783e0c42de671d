"""Printing generated text as it comes."""

from typing import Any

import jax
import transformers

import jaxshard
from jaxshard.generation.options import Options
from jaxshard.text import printable
from jaxshard.weights.source import Source


class _Printer(transformers.TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


def print_continuation(
    source: str, prompt: str, chat: bool, mesh: Any, dtype: Any, seed: int | None, **options: Any
) -> None:
    found = Source.find(source)
    if not any(name.startswith(("tokenizer", "vocab", "spiece")) for name in found.companions()):
        raise FileNotFoundError(f"{source} has no tokenizer. Save one into the folder first.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(found.folder)
    if not chat:
        ids = tokenizer(prompt)["input_ids"]
    elif tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)[
            "input_ids"
        ]
    else:
        raise ValueError(f"{source} has no chat template. Leave out --chat.")
    if not ids:
        raise ValueError("The prompt is empty. Give some text after --prompt.")
    if dtype is None and jax.default_backend() == "cpu":
        dtype = "float32"  # a CPU has no 16-bit arithmetic
    model = jaxshard.from_pretrained(source, mesh=mesh, param_dtype=dtype)
    printer = _Printer(tokenizer, skip_prompt=chat, skip_special_tokens=True)
    if Options.of(model, options).num_beams == 1:
        jaxshard.generate(model, [ids], streamer=printer, seed=seed, **options)
        return
    (best, *_) = jaxshard.generate(model, [ids], **options)
    text = tokenizer.decode(best[len(ids) if chat else 0 :], skip_special_tokens=True)
    printer.on_finalized_text(text, stream_end=True)
