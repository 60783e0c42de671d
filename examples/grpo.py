"""Group-relative policy optimisation with LoRA, on a reward that a program checks.

    python examples/grpo.py

The model is asked for the larger of two numbers. Put your own task in `question` and `reward`.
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

WIDTH, NEW_TOKENS, GROUP = 48, 12, 4
CLIP, KL_WEIGHT = 0.2, 0.01


def question(random: np.random.Generator) -> tuple[list[dict[str, str]], int]:
    a, b = random.choice(np.arange(10, 100), 2, replace=False)
    system = {"role": "system", "content": "Be brief."}
    return [system, {"role": "user", "content": f"Which is larger, {a} or {b}?"}], max(a, b)


def reward(completion: str, ended: bool, answer: int) -> float:
    """Half for naming the right number first, and half for ending in time."""
    return (re.findall(r"\d+", completion)[:1] == [str(answer)]) / 2 + ended / 2


def of_the_policy_itself(own: GenerationConfig) -> GenerationConfig:
    """Without the checkpoint's temperature, filters and penalties, which the loss does not know."""
    tokens = {"eos_token_id": own.eos_token_id, "pad_token_id": own.pad_token_id}
    return GenerationConfig(do_sample=True, top_k=0, **tokens)


def roll_out(model: Any, tokenizer: Any, questions: list, seed: int) -> tuple[Any, np.ndarray]:
    """`GROUP` completions of each question, and their rewards as `[questions, GROUP]`."""
    chats, answers = zip(*questions, strict=True)
    form = {"add_generation_prompt": True, "padding": True, "return_tensors": "np"}
    prompts = tokenizer.apply_chat_template(list(chats), return_dict=True, **form)
    sizes: Any = {"max_new_tokens": NEW_TOKENS, "num_return_sequences": GROUP}
    rollout = js.generate(model, **prompts, **sizes, rollout_length=WIDTH, seed=seed)
    pairs = zip(rollout.labels, rollout.ended, strict=True)
    texts = [tokenizer.decode(row[row != -100][: -1 if ended else None]) for row, ended in pairs]
    rewards = map(reward, texts, rollout.ended, np.repeat(answers, GROUP))
    return rollout, np.reshape(list(rewards), (-1, GROUP))


def advantages_of(rewards: np.ndarray) -> np.ndarray:
    spread = rewards.std(1, ddof=1, keepdims=True) + 1e-4
    return ((rewards - rewards.mean(1, keepdims=True)) / spread).astype("f").reshape(-1, 1)


def grpo_loss(output: Any, batch: dict) -> tuple[jax.Array, jax.Array]:
    """The clipped objective and a KL penalty, averaged over all the completions' tokens."""
    sampled, reference, advantages = batch["extra"]
    ratio, gap = jnp.exp(output.token_log_probs - sampled), reference - output.token_log_probs
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
    losses = KL_WEIGHT * ratio * (jnp.exp(gap) - gap - 1) - gain
    return jnp.where(batch["labels"] != -100, losses, 0).sum(), output.loss_count


@js.jit
def step(model: Any, optimizer: nnx.Optimizer, batch: dict, sampled: Any, advantages: Any) -> Any:
    reference = js.without_lora(model)(**batch).token_log_probs
    batch = batch | {"extra": (sampled, reference, advantages)}
    loss, grads = js.value_and_grad(model, batch, loss_fn=grpo_loss, wrt=nnx.LoRAParam)
    optimizer.update(model, grads)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mesh", help="like data=2,tensor=2")
    parser.add_argument("--quantize", choices=["int8", "nf4"], help="for QLoRA")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--questions", type=int, default=4, help="in each step")
    parser.add_argument("--out", default="out/grpo", help="the adapter's folder")
    args = parser.parse_args()
    js.enable_compilation_cache()
    mesh = args.mesh and js.parse_mesh(args.mesh)
    loading = {"mesh": mesh, "quantize": args.quantize, "scan_layers": True}
    model = js.from_pretrained(args.model, dtype="mixed", **loading)
    tokenizer, random = AutoTokenizer.from_pretrained(args.model), np.random.default_rng(0)
    own_settings = model.generation_config
    model.generation_config = of_the_policy_itself(own_settings)
    js.add_lora(model, rank=8, alpha=16, targets=["q_proj", "v_proj"], rngs=nnx.Rngs(0))
    js.check_output_folder(model, args.out)
    optimizer = js.place(nnx.Optimizer(model, optax.adamw(2e-3), wrt=nnx.LoRAParam), mesh)

    def draw() -> list:
        return [question(random) for _ in range(args.questions)]

    def report() -> None:
        rewards = [roll_out(model, tokenizer, each, n)[1] for n, each in enumerate(held_out)]
        print(f"held-out reward {np.mean(rewards):.3f}", flush=True)

    held_out = [draw() for _ in range(4)]
    report()
    for number in range(1, args.steps + 1):
        rollout, rewards = roll_out(model, tokenizer, draw(), seed=100 + number)
        batch = js.shard_batch(rollout.batch, mesh)
        loss = step(model, optimizer, batch, rollout.log_probs, advantages_of(rewards))
        if not np.isfinite(loss):
            raise SystemExit('The loss is not finite. See "A loss of NaN" in docs/training.md.')
        print(f"step {number}: reward {rewards.mean():.3f}", flush=True)
    report()
    model.generation_config = own_settings  # which are saved with the adapter
    js.save_lora(model, args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
