"""Direct preference optimisation with LoRA. The model without its adapters is the reference.

    python examples/dpo.py

The pairs are made up here: naming the larger of two numbers is preferred to naming the smaller.
Put your own in `pair`.
"""

import argparse
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from transformers import AutoTokenizer

import jaxshard as js

WIDTH, BETA = 40, 0.1


def pair(random: np.random.Generator) -> list[list[dict[str, str]]]:
    """The chosen conversation, then the rejected one."""
    a, b = random.choice(np.arange(10, 100), 2, replace=False)
    prompt = [{"role": "system", "content": "Help."}]
    prompt.append({"role": "user", "content": f"Pick one: {a} or {b}?"})
    answers = max(a, b), min(a, b)
    return [[*prompt, {"role": "assistant", "content": f"I pick {each}."}] for each in answers]


def batch_of(conversations: list, tokenizer: Any) -> dict[str, np.ndarray]:
    """A row for each conversation, in order, so that a pair's rows stay adjacent."""
    chats = js.tokenize_chats(conversations, tokenizer, last_turn_only=True)
    if (longest := max(map(len, chats["input_ids"]))) > WIDTH:
        raise ValueError(f"A conversation has {longest} tokens. Raise WIDTH.")
    # Padding on the right needs no mask: no real token sees it.
    return {
        name: np.array([row + [filler] * (WIDTH - len(row)) for row in chats[name]])
        for name, filler in (("input_ids", 0), ("labels", -100))
    }


def with_reference(model: Any, batch: dict) -> dict:
    return batch | {"extra": js.without_lora(model)(**batch).token_log_probs.sum(1)}


def dpo_loss(output: Any, batch: dict) -> tuple[jax.Array, int, jax.Array]:
    """The loss's sum, the number of pairs, and how many of them are ranked as wanted."""
    chosen, rejected = (output.token_log_probs.sum(1) - batch["extra"]).reshape(-1, 2).T
    margins = BETA * (chosen - rejected)
    return -jax.nn.log_sigmoid(margins).sum(), len(margins), (margins > 0).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mesh", help="like fsdp=2,tensor=2")
    parser.add_argument("--quantize", choices=["int8", "nf4"], help="for QLoRA")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--pairs", type=int, default=4, help="in each step")
    parser.add_argument("--out", default="out/dpo", help="the adapter's folder")
    args = parser.parse_args()
    js.enable_compilation_cache()
    mesh = args.mesh and js.parse_mesh(args.mesh)
    loading = {"mesh": mesh, "quantize": args.quantize, "scan_layers": True}
    model = js.from_pretrained(args.model, dtype="mixed", **loading)
    tokenizer, random = AutoTokenizer.from_pretrained(args.model), np.random.default_rng(0)
    js.add_lora(model, rank=8, alpha=16, targets=["q_proj", "v_proj"], rngs=nnx.Rngs(0))
    js.check_output_folder(model, args.out)
    optimizer = js.place(nnx.Optimizer(model, optax.adamw(2e-3), wrt=nnx.LoRAParam), mesh)

    def draw(pairs: int) -> dict[str, Any]:
        conversations = [each for _ in range(pairs) for each in pair(random)]
        return js.shard_batch(batch_of(conversations, tokenizer), mesh)

    @js.jit
    def step(model: Any, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
        batch = with_reference(model, batch)
        (loss, _), grads = js.value_and_grad(
            model, batch, loss_fn=dpo_loss, has_aux=True, rows_together=2, wrt=nnx.LoRAParam
        )
        optimizer.update(model, grads)
        return loss

    def report() -> None:
        total, count, right = dpo_loss(model(**held_out), with_reference(model, held_out))
        print(f"held-out loss {total / count:.4f}, {right} of {count} pairs improved", flush=True)

    held_out = draw(8 * args.pairs)
    report()
    losses: list[jax.Array] = []
    for number in range(1, args.steps + 1):
        losses.append(step(model, optimizer, draw(args.pairs)))
        if number % 5 == 0 or number == args.steps:  # reading a loss waits for the device
            if not np.isfinite(mean := np.mean(jax.device_get(losses))):
                raise SystemExit('The loss is not finite. See "A loss of NaN" in docs/training.md.')
            print(f"step {number}: {mean:.4f}", flush=True)
            losses.clear()
    report()
    js.save_lora(model, args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
