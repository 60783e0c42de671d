"""How the waits for compiling, starting and loading grow with the model, and memory with length."""

import argparse
import functools
import os
import statistics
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

# Each prints the time at which it has its tokens, since ending a process takes a while too.
_STARTS = {
    "jaxshard": """
import sys, time, jaxshard as js
count = int(sys.argv[2])
model = js.from_pretrained(sys.argv[1])
js.generate(model, [[32, 19609]], min_new_tokens=count, max_new_tokens=count)
print(time.time())
""",
    "transformers": """
import sys, time, torch, transformers
count = int(sys.argv[2])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
model.generate(torch.tensor([[32, 19609]]), min_new_tokens=count, max_new_tokens=count)
print(time.time())
""",
}
_LLAMA_1B: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "tie_word_embeddings": True,
}
show = functools.partial(print, flush=True)


def training(layers: int, scanned: bool) -> Callable[[], tuple[float, float, int]]:
    """Seconds to trace and lower a step, seconds in XLA, and the compilations in two more steps."""
    config, ids = transformers.GPT2Config(n_layer=layers, n_embd=192), rows.tokens(2, 64)
    model = js.from_config(config, rngs=nnx.Rngs(0), scan_layers=scanned)
    optimizer = nnx.Optimizer(model, optax.adamw(1e-5), wrt=nnx.Param)
    model.train()
    compilations: list[float] = []

    def listen(event: str, seconds: float, **_: Any) -> None:
        compilations.extend([seconds] * ("backend_compile" in event))

    @js.jit
    def step(model: Any, optimizer: Any, ids: Any) -> None:
        optimizer.update(model, js.value_and_grad(model, {"input_ids": ids, "labels": ids})[1])

    def work() -> tuple[float, float, int]:
        jax.monitoring.register_event_duration_secs_listener(listen)  # type: ignore[arg-type]
        started = time.perf_counter()
        step(model, optimizer, ids)  # which returns once it is compiled and under way
        seconds, in_xla, count = time.perf_counter() - started, sum(compilations), len(compilations)
        for shift in (1, 2):
            step(model, optimizer, ids + shift)
        return seconds - in_xla, in_xla, len(compilations) - count

    return work


def loading(folder: Path) -> Callable[[], None]:
    def work() -> None:
        jax.block_until_ready(js.from_pretrained(folder))

    return work


def loading_in_pytorch(folder: Path, owning: bool) -> Callable[[], None]:
    """transformers only maps the files. With `owning`, it also copies the weights, as we do."""
    transformers.logging.disable_progress_bar()

    def work() -> None:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        for weight in model.parameters() if owning else ():
            weight.data = weight.data.clone()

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


def _in_turns(*calls: tuple[Any, ...], rounds: int = 0) -> list[Any]:
    """For each function's name and arguments, the median time, or with no rounds its output."""
    module = "benchmarks.cpu.scaling"
    contenders = {repr(call): functools.partial(named, module, *call) for call in calls}
    results = contest(contenders, fresh_processes(), rounds=rounds, limit=900)
    if problems := [f"{name}: {each.problem}" for name, each in results.items() if each.problem]:
        raise SystemExit(problems[0])
    return [result.seconds if rounds else result.output for result in results.values()]


def show_compiling(_: int) -> None:
    for layers, scanned in ((4, False), (48, False), (48, True)):
        ((tracing, in_xla, later),) = _in_turns(("training", layers, scanned))
        show(
            f"A step of {layers} layers, scan_layers={scanned}: {tracing:.1f} s to trace and "
            f"lower, {in_xla:.1f} s in XLA, {later} compilations in later steps"
        )


def show_starting(rounds: int) -> None:
    def seconds(script: str, *arguments: Any) -> float:
        started = time.time()
        return float(measured(["-c", script, *arguments]).output) - started

    for source, count in ((rows.GPT2, 1), (rows.SMOL, 1), (rows.SMOL, 32)):
        for name, script in _STARTS.items():
            median = statistics.median(seconds(script, source, count) for _ in range(rounds))
            show(f"{source} in {name}, from a new process to {count} new tokens: {median:.1f} s")


def show_loading(rounds: int) -> None:
    for config in (transformers.GPT2Config(), transformers.LlamaConfig(**_LLAMA_1B)):
        config.dtype = "bfloat16"
        with tempfile.TemporaryDirectory() as scratch:
            size, _ = write_checkpoint(folder := Path(scratch), config)
            peers = (("loading_in_pytorch", folder, owning) for owning in (False, True))
            own, mapped, copied = _in_turns(("loading", folder), *peers, rounds=rounds)
        show(
            f"Loading {size / 1e9:.2f} GB: {own:.2f} s; transformers {mapped:.2f} s, "
            f"and {copied:.2f} s with a copy"
        )


def show_attention(_: int) -> None:
    short, long = _in_turns(("attention_bytes", 4096), ("attention_bytes", 40_960))
    show(f"Attention's memory: {short / 1e6:.0f} MB at 4,096 tokens, {long / 1e6:.0f} MB at 40,960")


def show_types(rounds: int) -> None:
    for title, count in (("reading 256 tokens", 1), ("decoding 32 tokens", 32)):
        calls = (("in_type", dtype, count) for dtype in ("float32", "bfloat16"))
        wide, narrow = _in_turns(*calls, rounds=rounds)
        show(f"SmolLM2 {title}: {wide:.2f} s in float32, {narrow:.2f} s in bfloat16")


def main() -> None:
    shows = (show_compiling, show_starting, show_loading, show_attention, show_types)
    parts = {each.__name__.removeprefix("show_"): each for each in shows}
    parser = argparse.ArgumentParser("python -m benchmarks.cpu.scaling", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    for name in arguments.only:
        parts[name](arguments.rounds)


if __name__ == "__main__":
    main()
