"""Printing generated text as it comes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import transformers

import jaxshard
from jaxshard.core.images.files import as_picture
from jaxshard.core.text import printable
from jaxshard.generation.options import Options
from jaxshard.generation.requests import language_model_of
from jaxshard.io.source import Source
from jaxshard.models.registry import MAIN_CLASSES


class _Printer(transformers.TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


def print_continuation(
    source: str,
    prompt: str,
    image: Path | None,
    chat: bool,
    mesh: Any,
    dtype: Any,
    ignore_tensors: Sequence[str],
    seed: int | None,
    quantize: str | None = None,
    **options: Any,
) -> None:
    found = Source.find(source)
    if not any(name.startswith(("tokenizer", "vocab", "spiece")) for name in found.files):
        raise FileNotFoundError(f"{source} has no tokenizer. Save one into the folder first.")
    taken = MAIN_CLASSES[found.config["model_type"]].generation_inputs
    if (image is None) == ("pixel_values" in taken):
        cure = "needs --image" if image is None else "reads no pictures, so it takes no --image"
        raise ValueError(f"{source} {cure}.")
    own = found.adapter and any(found.adapter.glob("tokenizer*"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        found.adapter if own else found.folder, trust_remote_code=False
    )
    inputs = {} if image is None else _beside_the_prompt(found.folder, image, prompt, taken)
    if image is None or prompt:
        inputs["input_ids"] = [_tokens(tokenizer, prompt, chat, source)]
    if dtype is None and jax.default_backend() == "cpu":
        dtype = "float32"  # a CPU has no 16-bit arithmetic
    model = jaxshard.from_pretrained(
        found, mesh=mesh, param_dtype=dtype, quantize=quantize, ignore_tensors=ignore_tensors
    )
    printer = _Printer(tokenizer, skip_prompt=chat or not prompt, skip_special_tokens=True)
    language_model_of(model)
    if Options.of(model, options).num_beams == 1:
        jaxshard.generate(model, **inputs, streamer=printer, seed=seed, **options)
        return
    best = jaxshard.generate(model, **inputs, output_log_probs=True, **options)
    shown = best.sequences[0, -best.log_probs.shape[1] if printer.skip_prompt else 0 :]
    printer.on_finalized_text(tokenizer.decode(shown, skip_special_tokens=True), stream_end=True)


def _tokens(tokenizer: Any, prompt: str, chat: bool, source: str) -> list[int]:
    if not prompt:
        raise ValueError("The prompt is empty. Give some text after --prompt.")
    if not chat:
        return tokenizer(prompt)["input_ids"]
    if not tokenizer.chat_template:
        raise ValueError(f"{source} has no chat template. Leave out --chat.")
    turn = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]


def _beside_the_prompt(
    folder: Path | None, image: Path, prompt: str, taken: Sequence[str]
) -> dict[str, Any]:
    picture = as_picture(image)
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    # Apart, because an older processor does not know how many placeholders to join them with.
    made = {**processor(text=[prompt]), **processor(images=picture, return_tensors="np")}
    return {name: value for name, value in made.items() if name in taken}
