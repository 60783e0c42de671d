"""Teaches a chat model a way of answering, with LoRA on the assistant's turns alone.

    python examples/chat_sft.py

The conversations are made up here. Put your own in `conversation`.
"""

import argparse
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from transformers import AutoTokenizer

import jaxshard as js

WIDTH = 136


def conversation(random: np.random.Generator) -> list[dict[str, str]]:
    messages = [{"role": "system", "content": "Help."}]
    for a, b in random.integers(10, 100, (2, 2)):
        messages.append({"role": "user", "content": f"Compare {a} and {b}."})
        messages.append({"role": "assistant", "content": f"low {min(a, b)}, high {max(a, b)}"})
    return messages


def batch_of(conversations: list, tokenizer: Any, rows: int) -> dict[str, np.ndarray]:
    """The first `rows` packed rows, so that every step has the same shape."""
    chats = js.tokenize_chats(conversations, tokenizer)
    packed = js.pack(chats["input_ids"], WIDTH, labels=chats["labels"], too_long="drop")
    return {name: array[:rows] for name, array in packed.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mesh", help="like fsdp=2,tensor=2")
    parser.add_argument("--quantize", choices=["int8", "nf4"], help="for QLoRA")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rows", type=int, default=2, help=f"of {WIDTH} tokens, in each step")
    parser.add_argument("--out", default="out/sft", help="the adapter's folder")
    args = parser.parse_args()
    mesh = args.mesh and js.parse_mesh(args.mesh)
    loading = {"mesh": mesh, "quantize": args.quantize, "scan_layers": True}
    model = js.from_pretrained(args.model, param_dtype="float32", **loading)
    tokenizer, random = AutoTokenizer.from_pretrained(args.model), np.random.default_rng(0)
    js.add_lora(model, rank=8, alpha=16, targets=["q_proj", "v_proj"], rngs=nnx.Rngs(0))
    optimizer = js.place(nnx.Optimizer(model, optax.adamw(2e-3), wrt=nnx.LoRAParam), mesh)

    def draw(rows: int) -> dict[str, Any]:
        conversations = [conversation(random) for _ in range(4 * rows)]
        return js.shard_batch(batch_of(conversations, tokenizer, rows), mesh)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model: Any, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
        loss, grads = js.value_and_grad(model, batch, wrt=nnx.LoRAParam)
        optimizer.update(model, grads)
        return loss

    held_out = draw(4 * args.rows)
    print(f"held-out loss {model(**held_out).loss:.4f}", flush=True)
    for number in range(1, args.steps + 1):
        print(f"step {number}: {step(model, optimizer, draw(args.rows)):.4f}", flush=True)
    print(f"held-out loss {model(**held_out).loss:.4f}")
    js.save_lora(model, args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
