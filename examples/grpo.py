"""Group-relative policy optimisation with LoRA, on a reward that a program checks.

    python examples/grpo.py --data prompts.jsonl --reward rewards.py --checkpoints out/grpo-steps

A row has a `prompt`, and its other columns go to the reward function. With no --data, the model is
asked for the larger of two numbers. With --checkpoints, running it again resumes.
"""

import argparse
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from transformers import AutoTokenizer, GenerationConfig

import jaxshard as js

CLIP, KL_WEIGHT = 0.2, 0.01


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--data", nargs="+", metavar="FILE", help="JSONL or Parquet")
    add("--eval-data", nargs="+", metavar="FILE", help="by default, rows held out of --data")
    add("--reward", nargs="+", metavar="FILE.py[:FUNCTION]", help="as for TRL; several are added")
    add("--mesh", help="like data=2,tensor=2")
    add("--quantize", choices=["int8", "nf4"], help="for QLoRA")
    add("--remat", choices=["block", "offload"], default=False, help="for long rows")
    add("--steps", type=int, help="by default, one pass over the prompts; 20 with no --data")
    add("--questions", type=int, default=4, help="prompts in each step")
    add("--group", type=int, default=4, help="completions of each prompt")
    add("--max-new-tokens", type=int, default=256, help="256, and 12 with no --data")
    add("--microbatches", type=int, default=1, help="cuts a step's packed rows, to save memory")
    add("--learning-rate", type=float, default=1e-4, help="1e-4, and 2e-3 with no --data")
    add("--eval-every", type=int, default=100, metavar="STEPS")
    add("--save-every", type=int, default=100, metavar="STEPS")
    add("--checkpoints", help="a folder to save progress in, and to resume from")
    add("--out", default="out/grpo", help="the adapter's folder")
    if parser.parse_args().data is None:
        parser.set_defaults(reward=[reward], steps=20, max_new_tokens=12, learning_rate=2e-3)
    args = parser.parse_args()
    if min(args.questions, args.microbatches, args.eval_every, args.save_every) < 1:
        parser.error("--questions, --microbatches, --eval-every and --save-every start at 1")
    if args.group < 2:
        parser.error("--group starts at 2, since completions are compared with each other")
    if not args.reward:
        parser.error("--data needs --reward, a Python file with a reward function")
    return args


def question(random: np.random.Generator) -> dict[str, Any]:
    a, b = random.choice(np.arange(10, 100), 2, replace=False)
    prompt = [{"role": "system", "content": "Be brief."}]
    prompt.append({"role": "user", "content": f"Which is larger, {a} or {b}?"})
    return {"prompt": prompt, "answer": str(max(a, b))}


def reward(completions: list, answer: list[str], finish_reasons: list[str]) -> list[float]:
    """Half for naming the right number first, and half for ending in time."""
    return [
        (re.findall(r"\d+", message["content"])[:1] == [right]) / 2 + (reason == "stop") / 2
        for (message,), right, reason in zip(completions, answer, finish_reasons, strict=True)
    ]


def read_data(args: argparse.Namespace) -> tuple[list, list]:
    """The rows to train on, and those to evaluate on."""
    random = np.random.default_rng(0)
    rows = js.read_rows(*args.data) if args.data else [question(random) for _ in range(416)]
    if args.eval_data:
        return rows, js.read_rows(*args.eval_data)
    return js.hold_out(rows) if args.data else (rows[16:], rows[:16])


def of_the_policy_itself(own: GenerationConfig) -> GenerationConfig:
    """Without the checkpoint's temperature, filters and penalties, which the loss does not know."""
    tokens = {"eos_token_id": own.eos_token_id, "pad_token_id": own.pad_token_id}
    return GenerationConfig(do_sample=True, top_k=0, **tokens)


def advantages_of(rewards: np.ndarray) -> np.ndarray:
    """For each of `[prompts, group]` rewards, how it stands in its group; 0 for a missing one."""
    known = np.ma.masked_invalid(rewards)
    spread = known.std(1, ddof=1, keepdims=True) + 1e-4
    return ((known - known.mean(1, keepdims=True)) / spread).filled(0).ravel()


def grpo_loss(output: Any, batch: dict) -> tuple[jax.Array, jax.Array]:
    """The clipped objective and a KL penalty, averaged over all the completions' tokens."""
    extra, log_probs = batch["extra"], output.token_log_probs
    ratio, advantages = jnp.exp(log_probs - extra["log_probs"]), extra["advantages"]
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
    gap = extra["reference"](**batch).token_log_probs - log_probs
    losses = KL_WEIGHT * ratio * (jnp.exp(gap) - gap - 1) - gain
    return jnp.where(batch["labels"] != -100, losses, 0).sum(), output.loss_count


def main(args: argparse.Namespace) -> None:
    js.enable_compilation_cache()
    data, rewards_of = read_data(args), js.Rewards(*args.reward)
    mesh = args.mesh and js.parse_mesh(args.mesh)
    loading = {"mesh": mesh, "quantize": args.quantize, "remat": args.remat, "scan_layers": True}
    model = js.from_pretrained(args.model, dtype="mixed", **loading)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    positions = model.config.get_text_config().max_position_embeddings
    training, held_out = (
        list(zip(rows, js.tokenize_prompts(rows, tokenizer, max_tokens=positions - 1), strict=True))
        for rows in data
    )
    own_settings = model.generation_config
    model.generation_config = of_the_policy_itself(own_settings)
    js.add_lora(model, rank=8, alpha=16, targets=["q_proj", "v_proj"], rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(args.learning_rate), wrt=nnx.LoRAParam)
    optimizer, batches = js.place(optimizer, mesh), js.ShuffledBatches(training, args.questions)

    def roll_out(questions: list, done: int, seed: int) -> tuple[list, np.ndarray]:
        """A group of completions of each question, and their rewards as `[questions, group]`."""
        rows, prompts = zip(*(each for each in questions for _ in range(args.group)), strict=True)
        room = [min(args.max_new_tokens, positions - len(prompt)) for prompt in prompts]
        completions = js.generate_batch(model, prompts, max_new_tokens=room, seed=seed)
        rewards = rewards_of(rows, completions, tokenizer, step=done)
        return completions, rewards.reshape(-1, args.group)

    @js.jit
    def step(model: Any, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
        batch = batch | {"extra": batch["extra"] | {"reference": js.without_lora(model)}}
        cuts = {"microbatches": args.microbatches}
        loss, grads = js.value_and_grad(model, batch, loss_fn=grpo_loss, **cuts)
        optimizer.update(model, grads)
        return loss

    def evaluate(done: int) -> None:
        print(f"held-out reward {np.nanmean(roll_out(held_out, done, seed=0)[1]):.3f}", flush=True)

    done, checkpoints = 0, args.checkpoints and js.Checkpoints(args.checkpoints)
    if checkpoints and checkpoints.latest_step is not None:
        done, position = checkpoints.restore(model, optimizer)
        batches.set_state(position)
        print(f"resumed after step {done}")
    js.check_output_folder(model, args.out, overwrite=done > 0)  # now, and not after the training
    steps = batches.steps_per_pass if args.steps is None else args.steps
    multiple = args.microbatches * model.layout.size("batch")  # the last counts the data shards
    evaluate(done)
    for number in range(done + 1, steps + 1):
        completions, rewards = roll_out(next(batches), number - 1, seed=number)
        advantages = advantages_of(rewards)
        batch = js.rollout_batch(completions, advantages=advantages, rows_multiple=multiple)
        if not np.isfinite(step(model, optimizer, js.shard_batch(batch, mesh))):
            raise ValueError('The loss is not finite. See "A loss of NaN" in docs/training.md.')
        print(f"step {number}: reward {np.nanmean(rewards):.3f}", flush=True)
        if checkpoints and (number % args.save_every == 0 or number == steps):
            checkpoints.save(number, model, optimizer, extra=batches.get_state())
        if number % args.eval_every == 0 or number == steps:
            evaluate(number)
    model.generation_config = own_settings  # which are saved with the adapter
    js.save_lora(model, args.out, overwrite=True)  # checkpoints may have come there since
    print(f"wrote {args.out}")
    if checkpoints:
        checkpoints.close()


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (ValueError, OSError, ImportError) as error:
        raise SystemExit(f"Error: {error}") from None
