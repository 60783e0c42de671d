"""The train step that is planned for, built from shapes alone."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxshard.io.configs import build_config
from jaxshard.io.load import abstract_model
from jaxshard.lora.adapters import add_lora
from jaxshard.models.base import PretrainedModel
from jaxshard.models.samples import sample_batch
from jaxshard.planning.workload import Choice, Workload
from jaxshard.training.flops import flops_per_step
from jaxshard.training.gradients import value_and_grad
from jaxshard.training.jit import jit


class TrainStep:
    """A model, its AdamW optimizer and a batch, as shapes with shardings."""

    dtype = "bfloat16"

    def __init__(self, workload: Workload, choice: Choice, mesh: Any) -> None:
        self.workload, self.choice = workload, choice
        importlib.import_module(workload.module)
        self.wrt = nnx.LoRAParam if workload.lora else nnx.Param
        self.model = abstract_model(
            build_config(workload.config, {}),
            mesh=mesh,
            cls=workload.architecture,
            dtype=self.dtype,
            param_dtype=workload.param_dtype,
            quantize=workload.quantize,
            remat=choice.remat,
            sequence_parallel=choice.sequence_parallel,
            pipeline_chunks=choice.pipeline_chunks,
            **({"scan_layers": True} if workload.scan_layers else {}),  # a subclass may not take it
        )
        if workload.lora:
            self.model = self._shapes_of(self._adapted)
        self.model.train()

    def _adapted(self, model: PretrainedModel) -> Any:
        rank = self.workload.lora or 0
        add_lora(model, rank=rank, alpha=2 * rank, rngs=nnx.Rngs(0))
        return model

    def _shapes_of(self, build: Callable[[Any], Any]) -> Any:
        return self.model.layout.abstract(jax.eval_shape(lambda m: build(nnx.clone(m)), self.model))

    @functools.cached_property
    def optimizer(self) -> Any:
        return self._shapes_of(lambda model: nnx.Optimizer(model, optax.adamw(1e-5), wrt=self.wrt))

    @functools.cached_property
    def batch(self) -> dict[str, jax.ShapeDtypeStruct]:
        rows = self.model.layout.sharding(self.model.layout.axes("batch"))
        arrays = sample_batch(self.model, self.workload.batch, self.workload.length)
        return {
            name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=rows)
            for name, array in arrays.items()
        }

    @property
    def has_loss(self) -> bool:
        return "labels" in self.batch or bool(self.model.whole_batch_loss)

    @property
    def parameter_bytes(self) -> int:
        return _bytes_per_device(nnx.state(self.model, nnx.Param))

    @property
    def optimizer_bytes(self) -> int:
        return _bytes_per_device(self.optimizer)

    def check_batch(self) -> None:
        """Raises what the model would, as for a length beyond its positions."""

        def prepare(batch: Any) -> None:
            self.model.prepare(**batch, **self.model.sample_switches())

        jax.eval_shape(prepare, self.batch)

    @property
    def _objective(self) -> dict[str, Any]:
        return {"wrt": self.wrt, "loss_fn": None if self.has_loss else _stand_in_loss}

    def needed_flops(self) -> int:
        batch = self.batch | self.model.sample_switches()
        return flops_per_step(self.model, batch, **self._objective)

    def traced(self) -> Any:
        options = self._objective
        options.update(microbatches=self.choice.microbatches, gather_once=self.choice.gather_once)

        @jit
        def step(model: PretrainedModel, optimizer: Any, batch: Any) -> jax.Array:
            loss, grads = value_and_grad(model, batch | self.model.sample_switches(), **options)
            optimizer.update(model, grads)
            return loss

        with jax.default_matmul_precision(None):
            return step.trace(self.model, self.optimizer, self.batch)


def compile_quickly(lowered: Any) -> Any:
    # Matrix products go to cuBLAS: generating them is slow, and changes no collective.
    return lowered.compile({"xla_gpu_enable_triton_gemm": False})


def _stand_in_loss(output: Any, _: Any) -> tuple[Any, int]:
    """Reads every output, so that the compiler drops no part of the model."""
    floats = [leaf for leaf in jax.tree.leaves(output) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return sum(jnp.square(leaf.astype(jnp.float32)).sum() for leaf in floats), 1


def _bytes_per_device(tree: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )
