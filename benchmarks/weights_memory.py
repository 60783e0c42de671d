"""Peak memory and time of converting, exporting and loading a large checkpoint.

python -m benchmarks.weights_memory [--gigabytes 8] [--scratch FOLDER]

It needs three times the checkpoint's size on disk. Each step runs in a process of its own.
"""

import argparse
import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import transformers

from benchmarks.processes import measured
from jaxshard.core.tensors import Tensor
from jaxshard.io.formats import safetensors
from jaxshard.io.load import abstract_model
from jaxshard.io.weights.parameters import stored_parameters

_LAYER_BYTES, _TABLES_BYTES = 0.354e9, 0.524e9
# Loading ends with a forward pass, since transformers maps the files and reads them late.
_LOAD = (
    "import sys, numpy, jaxshard\n"
    "jaxshard.from_pretrained(sys.argv[1])(numpy.arange(8)[None]).logits.block_until_ready()"
)
_PEER = (
    "import sys, torch, transformers\n"
    "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])\n"
    "with torch.no_grad(): model(torch.arange(8)[None])"
)
# What it takes to hold the weights in memory of one's own, as we do and as training must.
_OWNING = "\nfor weight in model.parameters(): weight.data = weight.data.clone()"


def write_checkpoint(folder: Path, config: Any) -> tuple[int, int]:
    """A random bf16 checkpoint. Returns its bytes and its largest tensor's."""
    config.save_pretrained(folder)
    noise = np.random.default_rng(0).normal(0, 0.02, 2**24 + 1).astype(jnp.bfloat16)
    tensors = {
        p.name: Tensor(p.stored_shape, noise.dtype, lambda _, p=p: np.resize(noise, p.stored_shape))  # type: ignore[misc]
        for p in stored_parameters(abstract_model(config))
    }
    safetensors.write(folder, tensors, 5 * 10**9)
    sizes = [tensor.nbytes for tensor in tensors.values()]
    return sum(sizes), max(sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument("--scratch", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        source, converted, exported = (Path(scratch, name) for name in ("hf", "jax", "back"))
        layers = max(1, round((args.gigabytes * 1e9 - _TABLES_BYTES) / _LAYER_BYTES))
        config = transformers.LlamaConfig(num_hidden_layers=layers, num_key_value_heads=8)
        size, largest = write_checkpoint(source, config)
        print(f"{size / 1e9:.2f} GB, the largest tensor {largest / 1e9:.2f} GB")
        copying, loading = 1e9 + 3 * largest, 1e9 + 1.2 * size
        steps = {
            "convert": (["-m", "jaxshard", "convert", source, converted], copying),
            "export": (["-m", "jaxshard", "export", converted, exported], copying),
            "load safetensors": (["-c", _LOAD, exported], loading),
            "load converted": (["-c", _LOAD, converted], loading),
        }
        if importlib.util.find_spec("torch"):
            steps["load in transformers"] = (["-c", _PEER, exported], loading)
            steps["the same, and a copy"] = (["-c", _PEER + _OWNING, exported], loading + size)
        for name, (arguments, limit) in steps.items():
            run = measured(arguments)
            print(
                f"{name:<22}{run.seconds:6.1f} s, peak {run.peak_bytes / 1e9:5.2f} GB "
                f"(limit {limit / 1e9:.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
