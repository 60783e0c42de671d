"""Direct preference optimisation with LoRA. The model without its adapters is the reference.

    python examples/dpo.py --data pairs.jsonl --checkpoints out/dpo-steps

A row has `chosen` and `rejected`, and perhaps a `prompt`. With no --data, the pairs are made up
here: naming the larger of two numbers is preferred. With --checkpoints, running it again resumes.
"""

import argparse
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from transformers import AutoTokenizer

import jaxshard as js

WIDTH = 40  # a batch's is this, doubled until its pairs fit, so that few programs compile
BETA = 0.1


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--data", nargs="+", metavar="FILE", help="JSONL or Parquet")
    add("--eval-data", nargs="+", metavar="FILE", help="by default, rows held out of --data")
    add("--max-length", type=int, help="pairs with a side of more tokens are left out")
    add("--mesh", help="like fsdp=2,tensor=2")
    add("--quantize", choices=["int8", "nf4"], help="for QLoRA")
    add("--remat", choices=["block", "offload"], default=False, help="for long rows")
    add("--steps", type=int, help="by default, one pass over the pairs; 25 with no --data")
    add("--pairs", type=int, default=4, help="in each step")
    add("--microbatches", type=int, default=1, help="cuts a step's pairs, to save memory")
    add("--learning-rate", type=float, default=1e-4, help="1e-4, and 2e-3 with no --data")
    add("--eval-every", type=int, default=100, metavar="STEPS")
    add("--save-every", type=int, default=100, metavar="STEPS")
    add("--checkpoints", help="a folder to save progress in, and to resume from")
    add("--out", default="out/dpo", help="the adapter's folder")
    if parser.parse_args().data is None:
        parser.set_defaults(steps=25, learning_rate=2e-3)
    args = parser.parse_args()
    if min(args.pairs, args.microbatches, args.eval_every, args.save_every) < 1:
        parser.error("--pairs, --microbatches, --eval-every and --save-every start at 1")
    if args.pairs % args.microbatches:
        parser.error(f"--pairs {args.pairs} must divide by --microbatches")
    return args


def pair(random: np.random.Generator) -> dict[str, Any]:
    a, b = random.choice(np.arange(10, 100), 2, replace=False)
    prompt = [{"role": "system", "content": "Help."}]
    prompt.append({"role": "user", "content": f"Pick one: {a} or {b}?"})
    return {"prompt": prompt, "chosen": f"I pick {max(a, b)}.", "rejected": f"I pick {min(a, b)}."}


def read_data(args: argparse.Namespace) -> tuple[list, list]:
    """The pairs to train on, and those to evaluate on."""
    random = np.random.default_rng(0)
    rows = js.read_rows(*args.data) if args.data else [pair(random) for _ in range(432)]
    if args.eval_data:
        return rows, js.read_rows(*args.eval_data)
    return js.hold_out(rows) if args.data else (rows[32:], rows[:32])


def tokenized(rows: list, tokenizer: Any, args: argparse.Namespace, limit: int) -> list[dict]:
    pairs = js.tokenize_pairs(rows, tokenizer, max_tokens=None if args.max_length else limit)
    if not (kept := [each for each in pairs if max(map(len, each["input_ids"])) <= limit]):
        raise ValueError(f"None of {len(pairs)} pairs fits {limit} tokens. Raise --max-length.")
    if left_out := len(pairs) - len(kept):
        print(f"left out {left_out} of {len(pairs)} pairs, as longer than {limit} tokens")
    return kept


def batch_of(pairs: list[dict], limit: int) -> dict[str, np.ndarray]:
    """Two adjacent rows for each pair. Padding on the right needs no mask: no token sees it."""
    width = WIDTH
    while any(len(side) > width for each in pairs for side in each["input_ids"]):
        width *= 2
    width = min(width, limit)
    return {
        name: np.array([row + [fill] * (width - len(row)) for each in pairs for row in each[name]])
        for name, fill in (("input_ids", 0), ("labels", -100))
    }


def dpo_loss(output: Any, batch: dict) -> tuple[jax.Array, int, jax.Array]:
    """The loss's sum, the number of pairs, and how many of them are ranked as wanted."""
    reference = batch["extra"](**batch).token_log_probs
    chosen, rejected = (output.token_log_probs - reference).sum(1).reshape(-1, 2).T
    margins = BETA * (chosen - rejected)
    return -jax.nn.log_sigmoid(margins).sum(), len(margins), (margins > 0).sum()


def main(args: argparse.Namespace) -> None:
    js.enable_compilation_cache()
    data, mesh = read_data(args), args.mesh and js.parse_mesh(args.mesh)
    loading = {"mesh": mesh, "quantize": args.quantize, "remat": args.remat, "scan_layers": True}
    model = js.from_pretrained(args.model, dtype="mixed", **loading)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    limit = args.max_length or model.config.get_text_config().max_position_embeddings
    training, held_out = (tokenized(rows, tokenizer, args, limit) for rows in data)
    js.add_lora(model, rank=8, alpha=16, targets=["q_proj", "v_proj"], rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(args.learning_rate), wrt=nnx.LoRAParam)
    optimizer, batches = js.place(optimizer, mesh), js.ShuffledBatches(training, args.pairs)

    @js.jit
    def step(model: Any, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
        batch = batch | {"extra": js.without_lora(model)}
        cuts = {"microbatches": args.microbatches, "rows_together": 2}
        (loss, _), grads = js.value_and_grad(model, batch, loss_fn=dpo_loss, has_aux=True, **cuts)
        optimizer.update(model, grads)
        return loss

    def evaluate() -> None:
        sums, size, reference = [], args.pairs // args.microbatches, js.without_lora(model)
        for start in range(0, len(held_out), size):
            batch = js.shard_batch(batch_of(held_out[start : start + size], limit), mesh)
            sums.append(dpo_loss(model(**batch), batch | {"extra": reference}))
        total, count, right = map(sum, zip(*sums, strict=True))
        print(f"held-out loss {total / count:.4f}, {right} of {count} pairs improved", flush=True)

    done, checkpoints = 0, args.checkpoints and js.Checkpoints(args.checkpoints)
    if checkpoints and checkpoints.latest_step is not None:
        done, position = checkpoints.restore(model, optimizer)
        batches.set_state(position)
        print(f"resumed after step {done}")
    js.check_output_folder(model, args.out, overwrite=done > 0)  # now, and not after the training
    steps = batches.steps_per_pass if args.steps is None else args.steps
    evaluate()
    losses: list[jax.Array] = []
    for number in range(done + 1, steps + 1):
        losses.append(step(model, optimizer, js.shard_batch(batch_of(next(batches), limit), mesh)))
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
