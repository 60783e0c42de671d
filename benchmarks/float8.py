"""What 8-bit products cost SmolLM2 in accuracy: each product's error, and 200 steps' loss.

The text is Python's own reference manual. A CPU rounds as a GPU does, so either will do.
"""

import argparse
import collections
import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import ml_dtypes
import numpy as np
import optax
import transformers
from flax import nnx

import jaxshard as js

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, ROWS, LENGTH, HELD_OUT = 200, 2, 128, 16
RUNS = {"bfloat16": None, "float8": "float8"}
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def batches() -> np.ndarray:
    """`[batches, rows, length]` tokens, none of which comes twice."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = "\n".join(dict.fromkeys(topics.values()))
    ids = np.array(tokenizer(text, verbose=False).input_ids, np.int32)
    rows = np.random.default_rng(0).permutation(ids[: -(len(ids) % LENGTH)].reshape(-1, LENGTH))
    return rows[: (STEPS + HELD_OUT) * ROWS].reshape(-1, ROWS, LENGTH)


def train(matmul_dtype: str | None) -> dict[str, Any]:
    """Each step's loss, and at the end that of held-out text, under the run's own products."""
    types: Any = {"dtype": "bfloat16", "param_dtype": "float32", "matmul_dtype": matmul_dtype}
    model, data = js.from_pretrained(MODEL, **types), batches()
    rate = optax.warmup_cosine_decay_schedule(0, 1e-4, 10, STEPS)
    optimizer = nnx.Optimizer(model, optax.adamw(rate), wrt=nnx.Param)

    @js.jit
    def step(model: Any, optimizer: nnx.Optimizer, ids: jax.Array) -> jax.Array:
        loss, grads = js.value_and_grad(model, {"input_ids": ids, "labels": ids})
        optimizer.update(model, grads)
        return loss

    def held_out() -> float:
        return float(np.mean([model(ids, labels=ids).loss for ids in data[STEPS:]]))

    losses = [float(step(model, optimizer, ids)) for ids in data[:STEPS]]
    found = {"losses": losses, "held_out": held_out()}
    js.set_matmul_dtype(model, None)
    return found | {"held_out_in_bfloat16": held_out()}


def plot(runs: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 3), layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        smooth = np.convolve(run["losses"], np.full(10, 0.1), "valid")
        axes.plot(np.arange(10, STEPS + 1), smooth, label=name, linewidth=1.2)
    axes.set(xlabel="Step", ylabel="Loss, mean of ten steps")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def print_errors() -> None:
    """Rounds the operands that PyTorch's float32 pass gives every third layer, in several ways."""
    import torch

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    calls, ids = [], torch.from_numpy(batches()[:2].reshape(-1, LENGTH)).long()

    def keep(layer: Any, inputs: tuple, output: Any) -> None:
        output.retain_grad()
        calls.append((inputs[0], layer.weight, output))

    for part in model.model.layers[2::3].modules():
        if isinstance(part, torch.nn.Linear):
            part.register_forward_hook(keep)
    model(ids, labels=ids).loss.backward()

    def rounded(array: np.ndarray, axis: int | None, dtype: type = E4M3) -> np.ndarray:
        share = np.abs(array).max(axis, keepdims=True) / float(ml_dtypes.finfo(dtype).max)
        scale = np.exp2(np.ceil(np.log2(np.maximum(share, 1e-30))))
        return (array / scale).astype(dtype).astype("f") * scale

    ways = {  # the axis that shares a scale in tokens and in weights, and the gradient's type
        "one scale a tensor, gradients in e5m2": (None, None, E5M2),
        "one scale a tensor": (None, None, E4M3),
        "one a token (ours)": (1, None, E4M3),
        "one a token and one an output": (1, 1, E4M3),
    }
    errors = collections.defaultdict(list)
    for inputs, weight, output in calls:
        x, w, dy = (a.detach().flatten(0, -2).numpy() for a in (inputs, weight, output.grad))
        for name, (tokens, outputs, dtype) in ways.items():
            a, b, c = rounded(x, tokens), rounded(w, outputs), rounded(dy, tokens, dtype)
            pairs = (a @ b.T, x @ w.T), (c @ b, dy @ w), (c.T @ a, dy.T @ x)
            errors[name].append([np.linalg.norm(p - q) / np.linalg.norm(q) for p, q in pairs])
    for name, found in errors.items():
        print(f"{name}:", "output {:.1%}, inputs {:.1%}, weights {:.1%}".format(*np.mean(found, 0)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.float8", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["errors", *RUNS], default=["errors", *RUNS])
    parser.add_argument(
        "--out", type=Path, default=Path("out/float8"), help="for losses and a plot"
    )
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        if name == "errors":
            print_errors()
        else:
            (args.out / f"{name}.json").write_text(json.dumps(train(RUNS[name])))
    runs = {path.stem: json.loads(path.read_text()) for path in sorted(args.out.glob("*.json"))}
    for name, run in runs.items():
        print(
            f"{name}: last 50 steps {np.mean(run['losses'][-50:]):.4f}, held out "
            f"{run['held_out']:.4f}, and with bfloat16 products {run['held_out_in_bfloat16']:.4f}"
        )
    if runs:
        plot(runs, args.out / "float8.png")


if __name__ == "__main__":
    main()
