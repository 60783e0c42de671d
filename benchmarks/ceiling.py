"""Compiles train steps and decoding for H100s, with no GPU, and prints their roofline limits."""

import argparse
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from transformers import SiglipConfig

import jaxshard as js
from benchmarks.jobs import (
    LLAMA_8B,
    QWEN3_06B,
    QWEN3_MOE,
    QWEN_05B,
    QWEN_7B,
    SAM_ENCODERS,
    EncoderPass,
    GrpoStep,
)
from jaxshard.core.annotations import Config
from jaxshard.generation import loop
from jaxshard.generation.logits_processors.chain import LogitsProcessors
from jaxshard.generation.options import Options
from jaxshard.generation.sampling import Sampler
from jaxshard.generation.search import Constraints
from jaxshard.io.load import abstract_model
from jaxshard.models.text_inputs import TextInputs
from jaxshard.planning import measure, roofline
from jaxshard.planning.hardware import GPUS, absent_devices, lowered_for
from jaxshard.planning.program import Program
from jaxshard.planning.results import Candidate
from jaxshard.planning.step import TrainStep
from jaxshard.planning.workload import Choice, Workload

_pipeline = partial(Choice, pipeline=4, microbatches=16)
STEPS = {  # the model, rows, length and layout
    "fsdp": (LLAMA_8B, 8, 8192, Choice(fsdp=8)),
    "fsdp-remat": (LLAMA_8B, 16, 8192, Choice(fsdp=8, remat=True)),
    "tensor": (LLAMA_8B, 4, 8192, Choice(tensor=8, sequence_parallel=True)),
    "pipeline": (LLAMA_8B, 32, 4096, _pipeline(data=2)),
    "pipeline-fsdp": (LLAMA_8B, 32, 4096, _pipeline(fsdp=2, gather_once=True)),
    "interleaved": (LLAMA_8B, 32, 4096, _pipeline(data=2, pipeline_chunks=4)),
    "context": (LLAMA_8B, 2, 32_768, Choice(context=4, fsdp=2, remat=True)),
    "small": (QWEN_05B, 8, 2048, Choice()),
    "fsdp-7b": (QWEN_7B, 8, 4096, Choice(fsdp=8)),
    "experts": (QWEN3_MOE, 8, 4096, Choice(expert=8)),
    "siglip": (SiglipConfig(architectures=["SiglipModel"]), 256, 64, Choice()),
}


class ReadmeStep(TrainStep):
    """The README's train step and compute type, taken from its first code block."""

    code = (Path(__file__).parents[1] / "README.md").read_text().split("```python")[1]
    dtype = re.findall(r'from_pretrained\(.* dtype="(\w+)"', code)[0]

    def traced(self) -> jax.stages.Traced:
        defined: dict[str, Any] = {"js": js}
        exec(re.findall(r"^@.*?\n\n", self.code, re.M | re.S)[0], defined)
        return defined["step"].trace(self.model, self.optimizer, self.batch["input_ids"])


def train_step(
    config: Config,
    rows: int,
    length: int,
    choice: Choice,
    kind: type[TrainStep] = TrainStep,
    gpu: str = "h100",
    **options: Any,
) -> str:
    devices = int(np.prod(list(choice.sizes.values())))
    workload = Workload(
        config.to_dict(), config.architectures[0], gpu, devices, rows, length, **options
    )
    found: Any = Candidate(workload, None, True, choice, **measure.compiled(workload, choice, kind))
    return (
        f"ceiling {found.ceiling:.1%}, {1e3 * found.estimated_seconds:.0f} ms of which "
        f"{1e3 * found.waiting_seconds:.0f} waiting, sent {found.communicated_bytes / 1e9:.0f} GB, "
        f"peak {found.total_bytes / 1e9:.1f} GB, on the host {found.host_bytes / 1e9:.0f} GB"
    )


def token_traffic(config: Config, rows: int, capacity: int) -> tuple[int, int]:
    """The bytes that `generate`'s loop moves for a token, and those of the matrices and cache."""
    device = absent_devices("h100", 1)[0]
    model = abstract_model(config, mesh=js.make_mesh(devices=[device]), param_dtype="bfloat16")
    model = model.layout.abstract(model)
    processors = LogitsProcessors.of(Options.of(model, {}), config.vocab_size)
    search = Sampler(Constraints(processors), np.int32(0), None, 1, np.int32(rows))
    prompt = TextInputs(np.zeros((rows, 16), np.int32), key_mask=np.ones((rows, 16), bool))
    progress = jax.eval_shape(lambda m: loop.prefill(m, search, prompt, None, capacity, 16), model)
    progress = model.layout.abstract(progress)
    decode = jax.jit(lambda m, now: loop.decoder_for(m, search)(now, 16), donate_argnums=1)
    program = Program(lowered_for(device, decode.trace(model, progress)).compile().as_text())
    kernels = [op for op in program.executed if op.in_loop]
    moved = sum(roofline.bytes_moved(program, op.instruction, op.scope) for op in kernels)
    read = (model.get_stack(), model.get_output_embeddings(), progress.cache)
    return moved, sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(read))


def decoding(rows: int, capacity: int) -> str:
    moved, needed = token_traffic(QWEN_7B, rows, capacity)
    return f"{moved / 1e9:.2f} GB a token, {moved / needed:.2f} times the weights and the cache"


def decoding_codes(rows: int = 8, capacity: int = 256) -> str:
    """One call with a cache on nf4 weights. Its useful work is to read those and the cache."""
    device = absent_devices("h100", 1)[0]
    mesh = js.make_mesh(devices=[device])
    model = abstract_model(QWEN_7B, mesh=mesh, param_dtype="bfloat16", quantize="nf4")
    cache = model.layout.abstract(jax.eval_shape(lambda m: m.init_cache(rows, capacity), model))
    ids = jax.ShapeDtypeStruct((rows, 1), "int32", sharding=model.layout.sharding())

    def token(model: Any, cache: js.KVCache, ids: jax.Array) -> tuple[jax.Array, js.KVCache]:
        output = model(ids, cache=cache)
        return output.logits.argmax(-1), output.cache

    traced = jax.jit(token, donate_argnums=1).trace(model, cache, ids)
    program, gpu = Program(lowered_for(device, traced).compile().as_text()), GPUS["h100"]
    read = jax.tree.leaves((model.get_stack(), model.get_output_embeddings(), cache))
    needed = sum(leaf.size * leaf.dtype.itemsize for leaf in read)
    moved = sum(roofline.bytes_moved(program, op.instruction, op.scope) for op in program.executed)
    share = needed / gpu.memory_bandwidth / roofline.replay(program, [], gpu, True).compute
    return f"ceiling {share:.1%} of the bandwidth, {moved / 1e9:.1f} GB for {needed / 1e9:.1f} GB"


_lora = partial(train_step, lora=16, param_dtype="bfloat16")
_qlora = partial(_lora, quantize="nf4")
_offloaded = Choice(remat="offload")
CASES: dict[str, Callable[[], str]] = {
    **{name: partial(train_step, *case) for name, case in STEPS.items()},
    **{f"readme-{n}": partial(train_step, *STEPS[n], ReadmeStep) for n in ("small", "fsdp")},
    "fsdp-float8": partial(train_step, *STEPS["fsdp"], matmul_dtype="float8"),
    "lora": partial(_lora, QWEN_7B, 1, 4096, Choice()),
    "qlora": partial(_qlora, QWEN_7B, 1, 4096, Choice()),
    "qlora-long": partial(_qlora, QWEN_7B, 1, 32_768, Choice(remat=True)),
    "qlora-offload": partial(_qlora, LLAMA_8B, 1, 80_000, _offloaded, gpu="rtx4090"),
    "optimizer-offload": partial(
        train_step, QWEN_7B, 1, 4096, Choice(remat=True), offload_optimizer=True
    ),
    "grpo": partial(_lora, QWEN3_06B, 8, 2048, Choice(), GrpoStep),
    **{
        name: partial(train_step, config, 8, 1, Choice(), EncoderPass, param_dtype="bfloat16")
        for name, config in SAM_ENCODERS.items()
    },
    "decode-nf4": decoding_codes,
    **{f"decode-{rows}": partial(decoding, rows, 4096) for rows in (1, 32)},
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ceiling", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    names = parser.parse_args().only
    jax.config.update("jax_platforms", "cpu")
    for name in names:
        start = time.perf_counter()
        print(f"{name}: {CASES[name]()}; took {time.perf_counter() - start:.0f} s", flush=True)
        jax.clear_caches()  # no other case can use them


if __name__ == "__main__":
    main()
