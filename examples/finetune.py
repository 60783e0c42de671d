"""Fine-tunes a language model on a text file and writes a Hugging Face folder.

    python examples/finetune.py --model distilbert/distilgpt2 --mesh data=2,tensor=2 --text my.txt

With no accelerator the mesh's devices are simulated on the CPU. Under Slurm, run it once for each
GPU with `srun`.
"""

import argparse
import codecs
import math
import os
import re
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from transformers import AutoTokenizer

import jaxshard as js


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a hub id or a folder")
    add("--text", type=Path, help="a text file; by default Python's language reference")
    add("--mesh", help="like data=2,tensor=2; by default pairs of devices share each layer")
    add("--out", type=Path, default=Path("out/finetuned"), help="the folder to write")
    add("--steps", type=int, default=15)
    add("--batch", type=int, default=4, help="rows in the global batch")
    add("--length", type=int, default=64, help="tokens in a row")
    add("--microbatches", type=int, default=1)
    add("--learning-rate", type=float, default=2e-4)
    add("--dtype", default="float32", help="the type to compute in; bfloat16 on a GPU or TPU")
    return parser.parse_args()


def start_devices(mesh: str | None) -> jax.sharding.Mesh:
    """Joins the other processes, if any, and simulates devices if there are no accelerators."""
    processes = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if jax.config.values["jax_num_cpu_devices"] < 1:
        wanted = math.prod(map(int, re.findall(r"\d+", mesh))) if mesh else 4
        jax.config.update("jax_num_cpu_devices", max(1, wanted // processes))
    if processes > 1:
        jax.distributed.initialize()
    if mesh:
        return js.parse_mesh(mesh)
    return js.make_mesh(data=-1, tensor=2 - jax.device_count() % 2)


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n\n".join(topics.values())
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        return path.read_text("utf-16" if wide else "utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def main(args: argparse.Namespace) -> None:
    mesh = start_devices(args.mesh)
    log = print if jax.process_index() == 0 else lambda *_, **__: None
    text = read_text(args.text)
    model = js.from_pretrained(args.model, mesh=mesh, param_dtype="float32", dtype=args.dtype)
    tokens = np.array(AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"])
    if len(tokens) < args.length:
        raise ValueError(f"The text has {len(tokens)} tokens, fewer than --length {args.length}.")
    log(f"{len(tokens):,} tokens; mesh {dict(mesh.shape)} of {mesh.devices.flat[0].device_kind}")

    rate = optax.linear_schedule(args.learning_rate, args.learning_rate / 10, args.steps)
    adamw = optax.adamw(rate, weight_decay=0.01, mask=js.decay_mask(model))
    optimizer = nnx.Optimizer(
        model, optax.chain(optax.clip_by_global_norm(1), adamw), wrt=nnx.Param
    )
    optimizer = js.place(optimizer, mesh)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model: Any, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
        loss, grads = js.value_and_grad(model, batch, microbatches=args.microbatches)
        optimizer.update(model, grads)
        return loss

    random = np.random.default_rng(0)  # every process draws the same global batches

    def draw_batch() -> dict:
        starts = random.integers(len(tokens) - args.length + 1, size=(args.batch, 1))
        rows = tokens[starts + np.arange(args.length)]
        return js.shard_batch({"input_ids": rows, "labels": rows}, mesh)

    loss_of = nnx.jit(lambda model, batch: model(**batch).loss)
    fixed = [draw_batch() for _ in range(3)]

    def evaluate() -> None:
        model.eval()
        log(f"loss on fixed batches: {np.mean([loss_of(model, batch) for batch in fixed]):.3f}")
        model.train()

    evaluate()
    for number in range(1, args.steps + 1):
        started = time.perf_counter()
        loss = float(step(model, optimizer, draw_batch()))
        log(f"  step {number}: loss {loss:.3f}, {time.perf_counter() - started:.1f} s", flush=True)
        if number % max(5, args.steps // 10) == 0 or number == args.steps:
            evaluate()
    js.save_pretrained(model, args.out)
    log(f"wrote {args.out}")


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (ValueError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None
