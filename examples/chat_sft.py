"""Teaches a chat model a way of answering, with LoRA on the assistant's turns alone.

    python examples/chat_sft.py

The conversations are made up here. Put your own in `conversation`, in any form that
`js.tokenize_chats` reads.
"""

import argparse
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from transformers import AutoTokenizer

import jaxshard as js

WIDTH = 136  # of a row, unless a conversation is longer


def conversation(random: np.random.Generator) -> list[dict[str, str]]:
    messages = [{"role": "system", "content": "Help."}]
    for a, b in random.integers(10, 100, (2, 2)):
        messages.append({"role": "user", "content": f"Compare {a} and {b}."})
        messages.append({"role": "assistant", "content": f"low {min(a, b)}, high {max(a, b)}"})
    return messages


def packed(conversations: list, tokenizer: Any, rows: int) -> dict[str, np.ndarray]:
    """Every conversation, whole, in rows of one width whose number divides by `rows`."""
    chats = js.tokenize_chats(conversations, tokenizer)
    longest = max(map(len, chats["input_ids"]))
    width = WIDTH * math.ceil(longest / WIDTH)
    return js.pack(chats["input_ids"], width, labels=chats["labels"], rows_multiple=rows)


def batches(data: dict, rows: int, random: np.random.Generator) -> Iterator[dict[str, np.ndarray]]:
    """One pass over the packed rows, shuffled, since `js.pack` puts the longest first."""
    filled = data["segment_ids"].any(axis=1).sum()  # empty rows stay last, beside a filled one
    order = np.concatenate([random.permutation(filled), np.arange(filled, len(data["labels"]))])
    for chosen in order.reshape(-1, rows):
        yield {name: array[chosen] for name, array in data.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mesh", help="like fsdp=2,tensor=2")
    parser.add_argument("--quantize", choices=["int8", "nf4"], help="for QLoRA")
    parser.add_argument("--steps", type=int, help="by default, one pass over the conversations")
    parser.add_argument("--rows", type=int, default=2, help="of packed conversations, in each step")
    parser.add_argument("--out", default="out/sft", help="the adapter's folder")
    args = parser.parse_args()
    js.enable_compilation_cache()
    mesh = args.mesh and js.parse_mesh(args.mesh)
    loading = {"mesh": mesh, "quantize": args.quantize, "scan_layers": True}
    model = js.from_pretrained(args.model, dtype="mixed", **loading)
    tokenizer, random = AutoTokenizer.from_pretrained(args.model), np.random.default_rng(0)
    js.add_lora(model, rank=8, alpha=16, targets=["q_proj", "v_proj"], rngs=nnx.Rngs(0))
    js.check_output_folder(model, args.out)
    optimizer = js.place(nnx.Optimizer(model, optax.adamw(2e-3), wrt=nnx.LoRAParam), mesh)

    @js.jit
    def step(model: Any, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
        loss, grads = js.value_and_grad(model, batch, wrt=nnx.LoRAParam)
        optimizer.update(model, grads)
        return loss

    def report() -> None:
        total = count = 0
        for batch in batches(held_out, args.rows, random):
            output = model(**js.shard_batch(batch, mesh))
            total, count = total + output.loss_sum, count + output.loss_count
        print(f"held-out loss {total / count:.4f}", flush=True)

    conversations = [conversation(random) for _ in range(96)]
    held_out = packed(conversations[:16], tokenizer, args.rows)
    training = packed(conversations[16:], tokenizer, args.rows)
    rows, width = training["input_ids"].shape
    steps = rows // args.rows if args.steps is None else args.steps
    print(
        f"{rows} rows of {width} tokens; {steps} steps make {steps * args.rows / rows:.2f} passes"
    )
    passes = (batch for _ in itertools.count() for batch in batches(training, args.rows, random))
    report()
    losses: list[jax.Array] = []
    for number, batch in enumerate(itertools.islice(passes, steps), start=1):
        losses.append(step(model, optimizer, js.shard_batch(batch, mesh)))
        if number % 5 == 0 or number == steps:  # reading a loss waits for the device
            if not np.isfinite(mean := np.mean(jax.device_get(losses))):
                raise SystemExit('The loss is not finite. See "A loss of NaN" in docs/training.md.')
            print(f"step {number}: {mean:.4f}", flush=True)
            losses.clear()
    report()
    js.save_lora(model, args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
