"""The jobs in jaxshard, written as the manual writes them."""

import functools
import math
import os
import re
from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx

import jaxshard as js
from benchmarks.contest import UnavailableError
from benchmarks.gpu.jobs import Job
from jaxshard.models import PretrainedModel
from jaxshard.planning import hardware, measure
from jaxshard.planning.results import Candidate
from jaxshard.planning.step import TrainStep
from jaxshard.planning.workload import Choice, Workload


def build(job: Job, contender: str) -> PretrainedModel:
    """`contender` is a back end of attention, or "float8" for 8-bit products."""
    options: Any = {"dtype": "bfloat16", "param_dtype": job.param_dtype}
    options["matmul_dtype" if contender == "float8" else "attention"] = contender
    try:
        model = js.from_config(job.config, rngs=nnx.Rngs(0), remat=job.remat, **options)
    except ValueError as error:
        raise (
            UnavailableError(error) if re.search("Cannot use|does not run", str(error)) else error
        ) from None
    if job.lora:
        js.add_lora(model, rank=job.lora, alpha=2 * job.lora, rngs=nnx.Rngs(0))
    return model


def trained(job: Job) -> type[nnx.Param]:
    return nnx.LoRAParam if job.lora else nnx.Param


def decode(job: Job, model: PretrainedModel, ids: jax.Array, **more: Any) -> Any:
    count = job.new_tokens
    return js.generate(model, ids, max_new_tokens=count, min_new_tokens=count, **more)


def take_the_gpu() -> None:
    """Gives this process nearly all of the memory. Call it before JAX first uses a device."""
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="true")
    os.environ.update(XLA_PYTHON_CLIENT_MEM_FRACTION=str(hardware.USABLE_SHARE))


def timed(job: Job, contender: str, repeats: int) -> Callable[[], dict[str, float | None]]:
    take_the_gpu()
    model, batch = build(job, contender), js.shard_batch(job.inputs(), None)

    @js.jit
    def step(
        model: PretrainedModel, optimizer: nnx.Optimizer, batch: dict[str, jax.Array]
    ) -> jax.Array:
        loss, grads = js.value_and_grad(model, batch, wrt=trained(job))
        optimizer.update(model, grads)
        return loss

    def once() -> Any:
        if job.trains:
            return step(model, optimizer, batch)
        return decode(job, model, batch["input_ids"]) if job.new_tokens else model(**batch)[0]

    if job.trains:
        model.train()
        optimizer = nnx.Optimizer(model, optax.adamw(1e-5), wrt=trained(job))

    def work() -> dict[str, float | None]:
        last = jax.block_until_ready([once() for _ in range(repeats)])[-1]
        figures = {"device_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")}
        if job.trains and not math.isfinite(last):
            raise FloatingPointError(f"the loss is {last}")
        return figures | ({"loss": float(last)} if job.trains else {})

    return work


def compiled_for_h100(job: Job) -> Callable[[], dict[str, float]]:
    """Returns a function that gives the train step's ceiling and memory, compiled for an H100."""
    if not hardware.has_cuda_plugin():
        raise UnavailableError(" ".join(hardware.install_advice().split()))

    class Step(TrainStep):
        @functools.cached_property
        def batch(self) -> dict[str, jax.ShapeDtypeStruct]:
            place = self.model.layout.sharding()
            return {
                name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=place)
                for name, array in job.inputs().items()
            }

    sizes = ("h100", 1, job.batch, job.length, job.lora)
    workload = Workload(job.config.to_dict(), job.architecture, *sizes, param_dtype=job.param_dtype)
    choice = Choice(remat=job.remat)

    def work() -> dict[str, float]:
        found: Any = Candidate(
            workload, None, True, choice, **measure.compiled(workload, choice, Step)
        )
        if found.total_bytes > hardware.USABLE_SHARE * hardware.GPUS["h100"].memory:
            raise MemoryError(f"the step needs {found.total_bytes / 1e9:.0f} GB")
        return {"ceiling": found.ceiling, "device_bytes": found.total_bytes}

    return work
