"""Fine-tunes the Q-Former of BLIP-2 or InstructBLIP on captions, with the other towers frozen.

    python examples/finetune_qformer.py --model Salesforce/blip2-opt-2.7b --mesh fsdp=-1

The images are plain colours, drawn here. Put your own images and captions in `examples`.
"""

import argparse
import time
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from PIL import Image
from transformers import AutoProcessor

import jaxshard as js


def examples() -> tuple[list[Image.Image], list[str]]:
    colours = ["red", "green", "blue", "yellow", "purple", "orange", "white", "black"]
    return [Image.new("RGB", (64, 64), c) for c in colours], [f"a {c} square\n" for c in colours]


def as_batch(model: Any, processor: Any, images: list, captions: list[str]) -> dict[str, Any]:
    asked = processor(images, ["a photo of"] * len(images), return_tensors="np")
    if model.config.text_config.is_encoder_decoder:  # T5 reads a prompt, and answers
        batch = asked
        target = processor.tokenizer(captions, padding=True, return_tensors="np")
    else:
        batch = target = processor(images, captions, padding=True, return_tensors="np")
    ids = target["input_ids"]
    is_text = (target["attention_mask"] == 1) & (ids != model.config.image_token_index)
    # InstructBLIP's Q-Former reads a text too, which must not give the caption away.
    instruction = {name: value for name, value in asked.items() if name.startswith("qformer_")}
    return {**batch, **instruction, "labels": np.where(is_text, ids, -100)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="Salesforce/blip2-opt-2.7b", help="a hub id or a folder")
    parser.add_argument("--mesh", help="like fsdp=4,tensor=2")
    parser.add_argument("--dtype", default="mixed", help="by default bfloat16 on accelerators")
    parser.add_argument("--steps", type=int, default=20, help="each on all the images")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="of AdamW")
    parser.add_argument("--out", default="out/blip2", help="the folder to write")
    args = parser.parse_args()
    js.enable_compilation_cache()
    mesh = args.mesh and js.parse_mesh(args.mesh)
    model = js.from_pretrained(args.model, mesh=mesh, param_dtype="float32", dtype=args.dtype)
    processor = AutoProcessor.from_pretrained(args.model)
    batch = js.shard_batch(as_batch(model, processor, *examples()), mesh)
    wrt = js.select("qformer.*", "query_tokens", "language_projection.*")
    js.check_output_folder(model, args.out)
    optimizer = js.place(nnx.Optimizer(model, optax.adamw(args.learning_rate), wrt=wrt), mesh)
    model.qformer.train()  # the frozen towers keep their dropout off

    @js.jit
    def step(model: Any, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
        loss, grads = js.value_and_grad(model, batch, wrt=wrt)
        optimizer.update(model, grads)
        return loss

    limit = js.peak_flops(mesh)
    needed = limit and js.flops_per_step(model, batch, wrt=wrt)
    print(f"step 1: loss {step(model, optimizer, batch):.4f}", flush=True)  # which compiles
    for first in range(2, args.steps + 1, 5):
        started, numbers = time.perf_counter(), range(first, min(first + 5, args.steps + 1))
        # Reading a loss waits for the device, so several steps are queued first.
        losses = jax.device_get([step(model, optimizer, batch) for _ in numbers])
        rate = len(numbers) / (time.perf_counter() - started)
        speed = f"{rate * len(batch['labels']):.1f} images/s"
        share = f", {rate * needed / limit:.0%} of the peak" if needed and limit else ""
        print(f"step {numbers[-1]}: loss {losses[-1]:.4f} at {speed}{share}", flush=True)
    js.save_pretrained(model, args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
