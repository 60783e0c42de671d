"""Fine-tunes the mask decoder of SAM or SAM 2 on box prompts, with the image encoder frozen.

    python examples/finetune_sam_decoder.py --steps 20
    python examples/finetune_sam_decoder.py --steps 20 --model facebook/sam2.1-hiera-tiny

The images are drawn here, and the task is one that SAM gets wrong at first: given a box round a
disc, to mark only its left half. Put your own images, boxes and masks in `example`.
"""

import argparse
import time
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jaxshard as js
from jaxshard.models.sam import prepare_inputs


def example(random: np.random.Generator, side: int = 256) -> tuple[np.ndarray, list, np.ndarray]:
    """An image, a box as (left, top, right, bottom), and the mask that is wanted."""
    radius, (x, y) = random.uniform(0.1, 0.25) * side, random.uniform(0.3, 0.7, 2) * side
    rows, columns = np.indices((side, side))
    disc = np.hypot(columns - x, rows - y) < radius
    image = random.normal(70, 10, (side, side, 3)) + disc[..., None] * random.uniform(60, 140, 3)
    box = [x - radius, y - radius, x + radius, y + radius]
    return image.clip(0, 255).astype(np.uint8), box, (disc & (columns < x)).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="facebook/sam-vit-base", help="a hub id or a folder")
    parser.add_argument("--images", type=int, default=2, help="how many to draw")
    parser.add_argument("--steps", type=int, default=20, help="each on all the images")
    parser.add_argument("--out", default="out/sam", help="the folder to write")
    args = parser.parse_args()
    js.enable_compilation_cache()
    model = js.from_pretrained(args.model, dtype="mixed")
    random = np.random.default_rng(0)

    def encoded(image: np.ndarray, box: list, mask: np.ndarray) -> dict[str, Any]:
        inputs = prepare_inputs(model, image, boxes=[box], true_masks=[mask])
        # The encoder is frozen, so each image goes through it once.
        embeddings = model.get_image_embeddings(inputs["pixel_values"])
        return {"image_embeddings": embeddings} | {k: inputs[k] for k in ("input_boxes", "labels")}

    rows = [encoded(*example(random)) for _ in range(args.images)]
    batch = jax.tree.map(lambda *arrays: np.concatenate(arrays), *rows)
    wrt = js.select("mask_decoder.*")
    js.check_output_folder(model, args.out)
    optimizer = nnx.Optimizer(model, optax.adamw(1e-4), wrt=wrt)
    model.train()  # in eval mode, SAM 2 swaps an unstable mask for another

    @js.jit
    def step(model: Any, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
        loss, grads = js.value_and_grad(model, batch | {"multimask_output": False}, wrt=wrt)
        optimizer.update(model, grads)
        return loss

    limit = js.peak_flops(model.mesh)
    needed = limit and js.flops_per_step(model, batch | {"multimask_output": False}, wrt=wrt)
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
