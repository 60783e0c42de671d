"""Compiles train steps and decoding for H100s that are not there, and prints what bounds them."""

import argparse
import re
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import transformers

import jaxshard as js
from jaxshard.generation import loop
from jaxshard.generation.options import Options
from jaxshard.generation.sampling import Filters
from jaxshard.generation.searches import Sampler
from jaxshard.io.load import abstract_model
from jaxshard.models.text_inputs import TextInputs
from jaxshard.planning import measure, roofline
from jaxshard.planning.hardware import absent_devices, lowered_for
from jaxshard.planning.program import Program
from jaxshard.planning.results import Candidate
from jaxshard.planning.step import TrainStep
from jaxshard.planning.workload import Choice, Workload
from jaxshard.stack.decoding import cast_once


def _decoder(kind: Any, *sizes: int, **more: Any) -> Any:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads"
    names += " num_key_value_heads vocab_size"
    return kind(
        **dict(zip(names.split(), sizes, strict=True)),
        architectures=[kind.__name__.replace("Config", "ForCausalLM")],
        max_position_embeddings=131_072,
        **more,
    )


LLAMA_8B = _decoder(transformers.LlamaConfig, 4096, 14_336, 32, 32, 8, 128_256)
QWEN_7B = _decoder(transformers.Qwen2Config, 3584, 18_944, 28, 28, 4, 152_064)
QWEN_05B = _decoder(
    transformers.Qwen2Config, 896, 4864, 24, 14, 2, 151_936, tie_word_embeddings=True
)
_STAGES: Any = {"pipeline": 4, "microbatches": 16}
STEPS = {  # the model, rows, length and layout
    "fsdp": (LLAMA_8B, 8, 8192, Choice(fsdp=8)),
    "fsdp-remat": (LLAMA_8B, 16, 8192, Choice(fsdp=8, remat=True)),
    "tensor": (LLAMA_8B, 4, 8192, Choice(tensor=8, sequence_parallel=True)),
    "pipeline": (LLAMA_8B, 32, 4096, Choice(data=2, **_STAGES)),
    "pipeline-fsdp": (LLAMA_8B, 32, 4096, Choice(fsdp=2, gather_once=True, **_STAGES)),
    "interleaved": (LLAMA_8B, 32, 4096, Choice(data=2, pipeline_chunks=4, **_STAGES)),
    "context": (LLAMA_8B, 2, 32_768, Choice(context=4, fsdp=2, remat=True)),
    "small": (QWEN_05B, 8, 2048, Choice()),
}


class ReadmeStep(TrainStep):
    """The step and the types of the README's loop, read from its text."""

    code = (Path(__file__).parents[1] / "README.md").read_text().split("```python")[1]
    dtype = re.findall(r'from_pretrained\(.* dtype="(\w+)"', code)[0]

    def traced(self) -> Any:
        defined: dict[str, Any] = {"js": js}
        exec(re.findall(r"^@.*?\n\n", self.code, re.M | re.S)[0], defined)
        return defined["step"].trace(self.model, self.optimizer, self.batch["input_ids"])


def train_step(
    config: Any, rows: int, length: int, choice: Choice, kind: type[TrainStep] = TrainStep
) -> str:
    devices = int(np.prod(list(choice.sizes.values())))
    workload = Workload(config.to_dict(), config.architectures[0], "h100", devices, rows, length)
    found: Any = Candidate(workload, None, True, choice, **measure.compiled(workload, choice, kind))
    return (
        f"ceiling {found.ceiling:.1%}, {1e3 * found.estimated_seconds:.0f} ms of which "
        f"{1e3 * found.waiting_seconds:.0f} waiting, sent {found.communicated_bytes / 1e9:.0f} GB, "
        f"peak {found.total_bytes / 1e9:.0f} GB"
    )


def token_traffic(config: Any, rows: int, capacity: int) -> tuple[int, int]:
    """The bytes that `generate`'s loop moves for a token, and those of the matrices and cache."""
    device = absent_devices("h100", 1)[0]
    model = abstract_model(config, mesh=js.make_mesh(devices=[device]), dtype="bfloat16")
    model = model.layout.abstract(jax.eval_shape(cast_once, model))
    search = Sampler(Filters.of(Options.of(model, {}), 0), np.int32(0), None, 1)
    prompt = TextInputs(np.zeros((rows, 16), np.int32), key_mask=np.ones((rows, 16), bool))
    progress = jax.eval_shape(lambda m: loop.prefill(m, search, prompt, None, capacity, 16), model)
    progress = model.layout.abstract(progress)
    decode = jax.jit(lambda m, now: loop.decoder_for(m, search)(now, 16), donate_argnums=1)
    program = Program(lowered_for(device, decode.trace(model, progress)).compile().as_text())
    kernels = [each[:2] for each in program.executed if each.in_loop]
    moved = sum(roofline.bytes_moved(program, *each) for each in kernels)
    read = (model.get_stack(), model.get_output_embeddings(), progress.cache)
    return moved, sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(read))


def decoding(rows: int, capacity: int) -> str:
    moved, needed = token_traffic(QWEN_7B, rows, capacity)
    return f"{moved / 1e9:.2f} GB a token, {moved / needed:.2f} times the weights and the cache"


CASES: Any = {name: (train_step, *case) for name, case in STEPS.items()}
CASES |= {f"readme-{name}": (*CASES[name], ReadmeStep) for name in ("small", "fsdp")}
CASES |= {"decode-1": (decoding, 1, 4096), "decode-32": (decoding, 32, 4096)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ceiling", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    names = parser.parse_args().only
    jax.config.update("jax_platforms", "cpu")
    for name in names:
        (run, *arguments), start = CASES[name], time.perf_counter()
        print(f"{name}: {run(*arguments)}; took {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
