"""Teaches a chat model a way of answering, with LoRA on the assistant's turns alone.

    python examples/chat_sft.py --data chats.jsonl --checkpoints out/sft-steps

A row has `messages`, or `prompt` and `completion`, or `text`. With no --data, the conversations
are made up here. With --checkpoints, running it again resumes.
"""

import argparse
import math
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from transformers import AutoTokenizer

import jaxshard as js

WIDTH = 136  # a row's is the first multiple of this that holds the longest conversation


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--data", nargs="+", metavar="FILE", help="JSONL or Parquet")
    add("--eval-data", nargs="+", metavar="FILE", help="by default, rows held out of --data")
    add("--max-length", type=int, help="tokens in a row; longer conversations are left out")
    add("--mesh", help="like fsdp=2,tensor=2")
    add("--quantize", choices=["int8", "nf4"], help="for QLoRA")
    add("--remat", choices=["block", "offload"], default=False, help="for long rows")
    add("--steps", type=int, help="by default, one pass over the conversations")
    add("--rows", type=int, default=2, help="of packed conversations, in each step")
    add("--microbatches", type=int, default=1, help="cuts a step's rows, to save memory")
    add("--learning-rate", type=float, default=1e-4, help="1e-4, and 2e-3 with no --data")
    add("--eval-every", type=int, default=100, metavar="STEPS")
    add("--save-every", type=int, default=100, metavar="STEPS")
    add("--checkpoints", help="a folder to save progress in, and to resume from")
    add("--out", default="out/sft", help="the adapter's folder")
    if parser.parse_args().data is None:
        parser.set_defaults(learning_rate=2e-3)
    args = parser.parse_args()
    if min(args.rows, args.microbatches, args.eval_every, args.save_every) < 1:
        parser.error("--rows, --microbatches, --eval-every and --save-every start at 1")
    if args.rows % args.microbatches:
        parser.error(f"--rows {args.rows} must divide by --microbatches")
    return args


def conversation(random: np.random.Generator) -> list[dict[str, str]]:
    messages = [{"role": "system", "content": "Help."}]
    for a, b in random.integers(10, 100, (2, 2)):
        messages.append({"role": "user", "content": f"Compare {a} and {b}."})
        messages.append({"role": "assistant", "content": f"low {min(a, b)}, high {max(a, b)}"})
    return messages


def read_data(args: argparse.Namespace) -> tuple[list, list]:
    """The conversations to train on, and those to evaluate on."""
    random = np.random.default_rng(0)
    rows = js.read_rows(*args.data) if args.data else [conversation(random) for _ in range(96)]
    if args.eval_data:
        return rows, js.read_rows(*args.eval_data)
    return js.hold_out(rows) if args.data else (rows[16:], rows[:16])


def packed(conversations: list, tokenizer: Any, args: argparse.Namespace, positions: int) -> dict:
    """The conversations, whole, in rows of one width whose number divides by `--rows`."""
    limit = None if args.max_length else positions
    chats = js.tokenize_chats(conversations, tokenizer, max_tokens=limit)
    ids, labels = chats["input_ids"], chats["labels"]
    width = args.max_length or min(WIDTH * math.ceil(max(map(len, ids)) / WIDTH), positions)
    if left_out := sum(len(each) > width for each in ids):
        print(f"left out {left_out} of {len(ids)} conversations, as longer than {width} tokens")
    return js.pack(ids, width, labels=labels, rows_multiple=args.rows, too_long="drop")


def main(args: argparse.Namespace) -> None:
    js.enable_compilation_cache()
    data, mesh = read_data(args), args.mesh and js.parse_mesh(args.mesh)
    loading = {"mesh": mesh, "quantize": args.quantize, "remat": args.remat, "scan_layers": True}
    model = js.from_pretrained(args.model, dtype="mixed", **loading)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    positions = model.config.get_text_config().max_position_embeddings
    training, held_out = (packed(rows, tokenizer, args, positions) for rows in data)
    js.add_lora(model, rank=8, alpha=16, targets=["q_proj", "v_proj"], rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(args.learning_rate), wrt=nnx.LoRAParam)
    optimizer, batches = js.place(optimizer, mesh), js.ShuffledBatches(training, args.rows)

    @js.jit
    def step(model: Any, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
        loss, grads = js.value_and_grad(model, batch, microbatches=args.microbatches)
        optimizer.update(model, grads)
        return loss

    def evaluate() -> None:
        total, count, size = 0, 0, args.rows // args.microbatches
        for start in range(0, len(held_out["labels"]), size):
            batch = {name: array[start : start + size] for name, array in held_out.items()}
            output = model(**js.shard_batch(batch, mesh))
            total, count = total + output.loss_sum, count + output.loss_count
        print(f"held-out loss {total / count:.4f}", flush=True)

    done, checkpoints = 0, args.checkpoints and js.Checkpoints(args.checkpoints)
    if checkpoints and checkpoints.latest_step is not None:
        done, position = checkpoints.restore(model, optimizer)
        batches.set_state(position)
        print(f"resumed after step {done}")
    js.check_output_folder(model, args.out, overwrite=done > 0)  # now, and not after the training
    steps = batches.steps_per_pass if args.steps is None else args.steps
    (rows, width), passes = training["labels"].shape, steps / batches.steps_per_pass
    print(f"{rows} rows of {width} tokens; {steps} steps make {passes:.2f} passes")
    evaluate()
    losses: list[jax.Array] = []
    for number in range(done + 1, steps + 1):
        losses.append(step(model, optimizer, js.shard_batch(next(batches), mesh)))
        saves = checkpoints and (number % args.save_every == 0 or number == steps)
        if number % 5 == 0 or number == steps or saves:  # reading a loss waits for the device
            if not np.isfinite(mean := np.mean(jax.device_get(losses))):
                raise ValueError('The loss is not finite. See "A loss of NaN" in docs/training.md.')
            print(f"step {number}: {mean:.4f}", flush=True)
            losses.clear()
        if saves:
            checkpoints.save(number, model, optimizer, extra=batches.get_state())
        if number % args.eval_every == 0 or number == steps:
            evaluate()
    js.save_lora(model, args.out, overwrite=True)  # checkpoints may have come there since
    print(f"wrote {args.out}")
    if checkpoints:
        checkpoints.close()


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (ValueError, OSError, ImportError) as error:
        raise SystemExit(f"Error: {error}") from None
