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
from transformers import LlamaConfig, Qwen2Config

import jaxshard as js
from jaxshard.core.annotations import Config
from jaxshard.generation import loop
from jaxshard.generation.logits_processors.chain import LogitsProcessors
from jaxshard.generation.options import Options
from jaxshard.generation.sampling import Sampler
from jaxshard.generation.search import Constraints
from jaxshard.io.load import abstract_model
from jaxshard.models.text_inputs import TextInputs
from jaxshard.planning import measure, roofline
from jaxshard.planning.hardware import absent_devices, lowered_for
from jaxshard.planning.program import Program
from jaxshard.planning.results import Candidate
from jaxshard.planning.step import TrainStep
from jaxshard.planning.workload import Choice, Workload


def _decoder(kind: type[Config], *sizes: int, **more: bool) -> Config:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads"
    names += " num_key_value_heads vocab_size"
    return kind(
        **dict(zip(names.split(), sizes, strict=True)),
        architectures=[kind.__name__.replace("Config", "ForCausalLM")],
        max_position_embeddings=131_072,
        **more,
    )


LLAMA_8B = _decoder(LlamaConfig, 4096, 14_336, 32, 32, 8, 128_256)
QWEN_7B = _decoder(Qwen2Config, 3584, 18_944, 28, 28, 4, 152_064)
QWEN_05B = _decoder(Qwen2Config, 896, 4864, 24, 14, 2, 151_936, tie_word_embeddings=True)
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
    config: Config, rows: int, length: int, choice: Choice, kind: type[TrainStep] = TrainStep
) -> str:
    devices = int(np.prod(list(choice.sizes.values())))
    workload = Workload(config.to_dict(), config.architectures[0], "h100", devices, rows, length)
    found: Any = Candidate(workload, None, True, choice, **measure.compiled(workload, choice, kind))
    return (
        f"ceiling {found.ceiling:.1%}, {1e3 * found.estimated_seconds:.0f} ms of which "
        f"{1e3 * found.waiting_seconds:.0f} waiting, sent {found.communicated_bytes / 1e9:.0f} GB, "
        f"peak {found.total_bytes / 1e9:.0f} GB"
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


CASES: dict[str, Callable[[], str]] = {
    **{name: partial(train_step, *case) for name, case in STEPS.items()},
    **{f"readme-{n}": partial(train_step, *STEPS[n], ReadmeStep) for n in ("small", "fsdp")},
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
