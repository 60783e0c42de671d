"""Fine-tunes a language model on a text file and writes a Hugging Face folder.

    python examples/finetune.py --model distilbert/distilgpt2 --mesh data=2,tensor=2 --text my.txt

With no accelerator the mesh's devices are simulated on the CPU. On a cluster, run it once for each
GPU with `srun` or `mpirun`, once on each host of a TPU pod, or anywhere with --coordinator,
--processes and --process-id. With --checkpoints, running it again resumes.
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


def local_path(text: str) -> Path:
    if "://" in text:  # now, and not after the training
        raise argparse.ArgumentTypeError(f"{text!r} is a URL. Give a local path.")
    return Path(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a hub id or a folder")
    add(
        "--text",
        type=local_path,
        help="documents between blank lines; by default Python's language reference",
    )
    add("--mesh", help="like data=2,tensor=2; by default pairs of devices share each layer")
    add("--out", type=local_path, default="out/finetuned", help="the folder to write")
    add("--overwrite", action="store_true", help="even if that is the source, or has other files")
    add("--checkpoints", help="a folder, gs:// or s3:// URL to save progress in and resume from")
    add("--save-every", type=int, default=5, metavar="STEPS")
    add("--log-every", type=int, default=5, metavar="STEPS")
    add("--steps", type=int, default=15)
    add("--batch", type=int, default=4, help="rows in the global batch")
    add("--length", type=int, default=64, help="tokens in a row")
    add("--microbatches", type=int, default=1)
    add("--lora", type=int, nargs="?", const=8, metavar="RANK", help="train adapters only")
    add("--learning-rate", type=float, help="by default 2e-4, and 2e-3 with --lora")
    add("--dtype", default="mixed", help="to compute in; by default bfloat16 on an accelerator")
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens for the others")
    add("--processes", type=int, help="how many there are; srun and mpirun say so themselves")
    add("--process-id", type=int, help="this one's number, from 0")
    return parser.parse_args()


def join_other_processes(args: argparse.Namespace) -> int:
    """Starts JAX's distributed runtime if this process is one of several. Returns how many."""
    env = os.environ
    count, number, gpu = args.processes, args.process_id, None
    if count is None and "OMPI_COMM_WORLD_SIZE" in env:  # JAX reads these for Open MPI 4 alone
        names = ("SIZE", "RANK", "LOCAL_RANK")
        count, number, gpu = (int(env[f"OMPI_COMM_WORLD_{name}"]) for name in names)
    elif count is None and "SLURM_STEP_NUM_TASKS" in env:
        count = int(env["SLURM_STEP_NUM_TASKS"])
    # JAX sets the first on a TPU machine. The second, where it is set, lists the pod's hosts.
    on_tpu_pod = "TPU_ML_PLATFORM" in env and "," in env.get("TPU_WORKER_HOSTNAMES", ",")
    if (count or 1) == 1 and not (args.coordinator or number or on_tpu_pod):
        return 1
    if args.coordinator and ":" not in args.coordinator:
        raise ValueError(f"--coordinator needs a port, as in {args.coordinator}:12355.")
    try:
        jax.distributed.initialize(args.coordinator, count, number, gpu)
    except (ValueError, ImportError, RuntimeError) as error:
        raise ValueError(
            f"Cannot find the other processes ({error}) Give each --coordinator HOST:PORT and, "
            "unless srun or mpirun starts them, --processes and --process-id."
        ) from None
    return count or 1


def start_devices(mesh: str | None, processes: int) -> jax.sharding.Mesh:
    """Simulates devices if there are no accelerators."""
    if jax.config.values["jax_num_cpu_devices"] < 1:
        wanted = math.prod(map(int, re.findall(r"\d+", mesh))) if mesh else 4
        jax.config.update("jax_num_cpu_devices", max(1, wanted // processes))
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
    mesh = start_devices(args.mesh, join_other_processes(args))
    js.enable_compilation_cache()
    log = print if jax.process_index() == 0 else lambda *_, **__: None
    paragraphs = [part for part in re.split(r"\n\s*\n", read_text(args.text)) if part.strip()]
    if not paragraphs:
        raise ValueError(f"{args.text} is empty.")
    model = js.from_pretrained(args.model, mesh=mesh, param_dtype="float32", dtype=args.dtype)
    # Now, and not after the training. A run that resumes has passed this check before.
    resumes = args.checkpoints and js.Checkpoints(args.checkpoints).latest_step is not None
    overwrite = args.overwrite or bool(resumes)
    js.check_output_folder(model, args.out, overwrite=overwrite)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    documents = [ids + end for ids in tokenizer(paragraphs, verbose=False)["input_ids"]]
    rows = js.pack(documents, args.length)
    count, device = len(rows["input_ids"]), mesh.devices.flat[0].device_kind
    log(f"{len(documents):,} documents in {count:,} rows; mesh {dict(mesh.shape)} of {device}")

    wrt = nnx.LoRAParam if args.lora else nnx.Param
    if args.lora:
        js.add_lora(model, rank=args.lora, alpha=2 * args.lora, rngs=nnx.Rngs(0))
        js.check_output_folder(model, f"{args.out}-lora", overwrite=overwrite)
    peak = args.learning_rate or (2e-3 if args.lora else 2e-4)
    rate = optax.linear_schedule(peak, peak / 10, args.steps)
    adamw = optax.adamw(rate, weight_decay=0.01, mask=js.decay_mask(model))
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1), adamw), wrt=wrt)
    optimizer = js.place(optimizer, mesh)

    @js.jit
    def step(model: Any, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
        loss, grads = js.value_and_grad(model, batch, microbatches=args.microbatches, wrt=wrt)
        optimizer.update(model, grads)
        return loss

    random = np.random.default_rng(0)  # every process draws the same global batches

    def draw_batch() -> dict:
        drawn = random.integers(count, size=args.batch)
        return js.shard_batch({name: array[drawn] for name, array in rows.items()}, mesh)

    loss_of = js.jit(lambda model, batch: model(**batch).loss)
    fixed = [draw_batch() for _ in range(3)]

    limit = js.peak_flops(mesh)
    needed = limit and js.flops_per_step(model, fixed[0], wrt=wrt)

    def speed(seconds: float) -> str:
        share = f", {needed / seconds / limit:.0%} of the peak" if needed and limit else ""
        return f"{seconds:.1f} s, {args.batch * args.length / seconds:,.0f} tokens/s{share}"

    def evaluate() -> None:
        model.eval()
        log(f"loss on fixed batches: {np.mean([loss_of(model, batch) for batch in fixed]):.3f}")
        model.train()

    def train(done: int, checkpoints: js.Checkpoints | None = None) -> None:
        evaluate()
        losses, started = {}, time.perf_counter()
        for number in range(done + 1, args.steps + 1):
            losses[number], is_last = step(model, optimizer, draw_batch()), number == args.steps
            saves = checkpoints is not None and (number % args.save_every == 0 or is_last)
            evaluates = number % max(5, args.steps // 10) == 0 or is_last
            # Reading a loss waits for the device, so most steps only queue their work.
            if not (saves or evaluates or number % args.log_every == 0 or number == done + 1):
                continue
            losses = jax.device_get(losses)
            pace = speed((time.perf_counter() - started) / len(losses))
            for each, loss in losses.items():
                log(f"  step {each}: loss {loss:.9g}, {pace}", flush=True)
                if not np.isfinite(loss):
                    raise ValueError(
                        'The loss is not finite. See "A loss of NaN" in docs/training.md.'
                    )
            if checkpoints and saves:
                checkpoints.save(number, model, optimizer, extra=random.bit_generator.state)
            if evaluates:
                evaluate()
            losses, started = {}, time.perf_counter()

    if args.checkpoints is None:
        train(0)
    else:
        with js.Checkpoints(args.checkpoints) as checkpoints:
            done = 0
            if checkpoints.latest_step is not None:
                done, random.bit_generator.state = checkpoints.restore(model, optimizer)
                log(f"resumed after step {done}")
            train(done, checkpoints)
    if args.lora:
        js.save_lora(model, f"{args.out}-lora", overwrite=True)
        js.merge_lora(model)
        log(f"wrote {args.out}-lora")
    js.save_pretrained(model, args.out, overwrite=True)  # logs or checkpoints may have come since
    log(f"wrote {args.out}")


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (ValueError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None
