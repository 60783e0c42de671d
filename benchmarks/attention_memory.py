"""Peak memory of causal attention, forward and backward: python -m benchmarks.attention_memory"""

import argparse
import importlib.util
import sys
import time

import numpy as np

from benchmarks.processes import measured


def run(library: str, shape: tuple[int, ...]) -> None:
    q, k, v = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    if library == "pytorch":
        import torch

        inputs = [torch.from_numpy(array).transpose(1, 2).requires_grad_() for array in (q, k, v)]
        attend = torch.nn.functional.scaled_dot_product_attention

        def gradient() -> np.ndarray:
            grads = torch.autograd.grad(attend(*inputs, is_causal=True).square().sum(), inputs)
            return grads[0].numpy()

    else:
        import jax

        import jaxshard as js

        def loss(*qkv: jax.Array) -> jax.Array:
            return (js.flash_attention(*qkv, causal=True, implementation="blockwise") ** 2).sum()

        program = jax.jit(jax.grad(loss, (0, 1, 2))).lower(q, k, v).compile()

        def gradient() -> np.ndarray:
            return np.asarray(program(q, k, v)[0])

    started = time.perf_counter()
    norm = np.linalg.norm(gradient().astype(np.float64))
    print(f"{library:9} {time.perf_counter() - started:6.1f} s  |dq| {norm:.3f}", end="  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=16_384)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--head-dim", type=int, default=64)
    parser.add_argument("--only", choices=["jaxshard", "pytorch"], help="run in this process")
    args = parser.parse_args()
    if args.only:
        run(args.only, (1, args.length, args.heads, args.head_dim))
        return
    for library in ("jaxshard", "pytorch"):
        if library == "pytorch" and importlib.util.find_spec("torch") is None:
            print("pytorch   is not installed")
            continue
        child = measured(["-m", "benchmarks.attention_memory", *sys.argv[1:], "--only", library])
        print(f"{child.output}  peak RSS {child.peak_bytes / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
