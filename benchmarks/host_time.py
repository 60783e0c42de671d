"""The host's time for a train step under js.jit, jax.jit and nnx.jit, on a deep and tiny model."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import transformers
from flax import nnx

import jaxshard as js

_CALLS, _ROUNDS = 20, 15


def steps(layers: int, wrt: type) -> dict[str, Callable[[], jax.Array]]:
    """One step for each way to compile it. They do next to no arithmetic, but on every variable."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 16}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.Qwen2Config(num_hidden_layers=layers, **sizes, **heads)
    model = js.from_config(config, rngs=nnx.Rngs(0))
    if wrt is nnx.LoRAParam:
        js.add_lora(model, rank=2, alpha=4, rngs=nnx.Rngs(0))
    trainee = model, nnx.Optimizer(model, optax.adamw(1e-5), wrt=wrt)
    ids = jax.device_put(np.zeros((1, 4), np.int32))

    def step(model: Any, optimizer: nnx.Optimizer, ids: jax.Array) -> jax.Array:
        optimizer.update(model, jax.tree.map(lambda w: w * ids[0, 0], nnx.state(model, wrt)))
        return ids.sum()

    def in_place(jitted: Callable[..., jax.Array]) -> Callable[[], jax.Array]:
        own = js.copy_model(trainee)
        return lambda: jitted(*own, ids)

    def returned(flatten: Callable[[Any], Any], unflatten: Callable[[Any], Any]) -> Any:
        def pure(state: Any, ids: jax.Array) -> Any:
            model, optimizer = nnx.clone(unflatten(state))
            loss = step(model, optimizer, ids)
            return flatten((model, optimizer)), loss

        jitted, state = jax.jit(pure, donate_argnums=0), flatten(js.copy_model(trainee))

        def call() -> jax.Array:
            nonlocal state
            state, loss = jitted(state, ids)
            return loss

        return call

    graphdef, tree = nnx.graphdef(trainee), jax.tree.structure(trainee)
    return {
        "js.jit": in_place(js.jit(step)),
        "jax.jit, a list of arrays": returned(
            jax.tree.leaves, lambda a: jax.tree.unflatten(tree, a)
        ),
        "jax.jit, nnx.split's state": returned(nnx.state, lambda s: nnx.merge(graphdef, s)),
        "jax.jit, the modules": returned(lambda both: both, lambda both: both),
        "nnx.jit": in_place(nnx.jit(step, donate_argnums=(0, 1))),
    }


def seconds_a_call(step: Callable[[], jax.Array]) -> float:
    """Of the calling thread alone, so that the step's own arithmetic does not count."""
    started = time.thread_time()
    for _ in range(_CALLS):
        step().block_until_ready()
    return (time.thread_time() - started) / _CALLS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_time", description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    layers = parser.parse_args().layers
    for job, wrt in (("whole", nnx.Param), ("LoRA", nnx.LoRAParam)):
        ways = steps(layers, wrt)
        _, *rounds = ([seconds_a_call(way) for way in ways.values()] for _ in range(_ROUNDS + 1))
        for name, times in zip(ways, zip(*rounds, strict=True), strict=True):
            print(f"{job:<7}{name:<28}{1e3 * statistics.median(times):6.2f} ms", flush=True)


if __name__ == "__main__":
    main()
