"""How compilation, loading and memory grow: python -m benchmarks.cpu.scaling"""

import functools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import optax
import transformers
from flax import nnx

import jaxshard as js
from benchmarks.contest import contest, fresh_processes, named, peak_bytes
from benchmarks.cpu import ours, rows
from benchmarks.processes import measured
from benchmarks.weights_memory import write_checkpoint

_FIRST_TOKEN = """
import sys, jaxshard as js
js.generate(js.from_pretrained(sys.argv[1]), [[32, 19609]], max_new_tokens=1)
"""


def training(layers: int, scanned: bool) -> Callable[[], tuple[float, int]]:
    """Seconds to trace and compile a step, and the compilations in five more steps."""
    config, ids = transformers.GPT2Config(n_layer=layers, n_embd=192), rows.tokens(2, 64)
    model = js.from_config(config, rngs=nnx.Rngs(0), scan_layers=scanned)
    optimizer = nnx.Optimizer(model, optax.adamw(1e-5), wrt=nnx.Param)
    model.train()
    events: list[tuple[str, float]] = []

    @nnx.jit(donate_argnums=(0, 1))
    def step(model: Any, optimizer: Any, ids: Any) -> None:
        optimizer.update(model, js.value_and_grad(model, {"input_ids": ids, "labels": ids})[1])

    def work() -> tuple[float, int]:
        started = time.perf_counter()
        step(model, optimizer, ids)  # which returns once it is compiled and under way
        seconds = time.perf_counter() - started
        jax.monitoring.register_event_duration_secs_listener(lambda *e, **_: events.append(e))
        for shift in range(5):
            step(model, optimizer, ids + shift)
        return seconds, sum("backend_compile" in name for name, _ in events)

    return work


def loading(folder: Path) -> Callable[[], None]:
    def work() -> None:
        jax.block_until_ready(js.from_pretrained(folder))

    return work


def attention_bytes(length: int) -> Callable[[], int]:
    ours.attend(1024)()  # so that the compiler's own memory is counted before
    before = peak_bytes()
    return lambda: ours.attend(length)() and peak_bytes() - before


def in_type(dtype: str, new_tokens: int) -> Callable[[], None]:
    model = js.from_pretrained(rows.SMOL, param_dtype=dtype)
    counts: Any = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}

    def work() -> None:
        js.generate(model, rows.tokens(1, 256 if new_tokens == 1 else rows.PROMPT), **counts)

    return work


def _pair(function: str, first: tuple, second: tuple, rounds: int = 0) -> Any:
    build = functools.partial(functools.partial, named, "benchmarks.cpu.scaling", function)
    contenders = {"first": build(*first), "second": build(*second)}
    results = list(contest(contenders, fresh_processes(), rounds=rounds, limit=900).values())
    if problems := [result.problem for result in results if result.problem]:
        raise SystemExit(f"{function}: {problems[0]}")
    return [result.seconds if rounds else result.output for result in results]


def main() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    show = functools.partial(print, flush=True)
    for scanned in (False, True):
        (few, again), (many, more) = _pair("training", (4, scanned), (48, scanned))
        show(f"Compiling a step, scan_layers={scanned}: {few:.1f} s at 4 layers, {many:.1f} at 48")
        show(f"Compilations in later steps: {again + more}")
    first_token = [measured(["-c", _FIRST_TOKEN, rows.GPT2]).seconds for _ in range(3)]
    show(f"GPT-2 from a new process to its first token: {sorted(first_token)[1]:.1f} s")
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, name) for name in ("usual", "large")]
        configs = [transformers.GPT2Config(n_layer=layers) for layers in (12, 170)]
        sizes = [write_checkpoint(*pair)[0] for pair in zip(folders, configs, strict=True)]
        times = _pair("loading", (folders[0],), (folders[1],), rounds=1)
    for size, seconds in zip(sizes, times, strict=True):
        show(f"Loading {size / 1e9:.2f} GB: {seconds:.1f} s")
    short, long = _pair("attention_bytes", (4096,), (40_960,))
    show(f"Attention's memory: {short / 1e6:.0f} MB at 4,096 tokens, {long / 1e6:.0f} MB at 40,960")
    for title, count in (("reading 256 tokens", 1), ("decoding 32 tokens", 32)):
        wide, narrow = _pair("in_type", ("float32", count), ("bfloat16", count), rounds=3)
        show(f"SmolLM2 {title}: {wide:.2f} s in float32, {narrow:.2f} s in bfloat16")


if __name__ == "__main__":
    main()
