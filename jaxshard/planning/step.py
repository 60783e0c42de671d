"""The train step that the planner compiles, built from shapes with no weights."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import PyTree

from jaxshard.io.load import abstract_model
from jaxshard.io.metadata.config import build_config
from jaxshard.lora.adapters import add_lora
from jaxshard.models.base import PretrainedModel
from jaxshard.models.samples import sample_batch
from jaxshard.planning.workload import Choice, Workload
from jaxshard.sharding.layout import MeshLike
from jaxshard.training.flops import flops_per_step
from jaxshard.training.gradients import value_and_grad
from jaxshard.training.jit import jit
from jaxshard.training.offload import is_offloaded, offload, resting

T = TypeVar("T")
_Batch = dict[str, jax.ShapeDtypeStruct]


class TrainStep:
    """A model, its AdamW optimizer and a batch, as shapes with shardings."""

    dtype = "bfloat16"

    def __init__(self, workload: Workload, choice: Choice, mesh: MeshLike) -> None:
        self.workload, self.choice = workload, choice
        importlib.import_module(workload.module)  # registers a family from outside jaxshard
        self.wrt = nnx.LoRAParam if workload.lora else nnx.Param
        self.model = abstract_model(
            build_config(workload.config, {}),
            mesh=mesh,
            cls=workload.architecture,
            dtype=self.dtype,
            param_dtype=workload.param_dtype,
            quantize=workload.quantize,
            matmul_dtype=workload.matmul_dtype,
            remat=choice.remat,
            sequence_parallel=choice.sequence_parallel,
            pipeline_chunks=choice.pipeline_chunks,
            **({"scan_layers": True} if workload.scan_layers else {}),  # a subclass may not take it
        )
        if workload.lora:
            self.model = self._shapes_of(self._adapted)
        self.model.train()

    def _adapted(self, model: PretrainedModel) -> PretrainedModel:
        rank = self.workload.lora or 0
        add_lora(model, rank=rank, alpha=2 * rank, rngs=nnx.Rngs(0))
        return model

    def _shapes_of(self, build: Callable[[PretrainedModel], T]) -> T:
        """What `build` would make of the model, as shapes with shardings."""
        return self.model.layout.abstract(jax.eval_shape(lambda m: build(nnx.clone(m)), self.model))

    @functools.cached_property
    def optimizer(self) -> nnx.Optimizer:
        adamw, on_host = optax.adamw(1e-5), self.workload.offload_optimizer
        optimizer = self._shapes_of(lambda model: nnx.Optimizer(model, adamw, wrt=self.wrt))
        if on_host:
            optimizer.tx = offload(adamw)
            optimizer = jax.tree.map(lambda x: x.update(sharding=resting(x.sharding, x)), optimizer)
        return optimizer

    @functools.cached_property
    def batch(self) -> _Batch:
        rows = self.model.layout.sharding(self.model.layout.axes("batch"))
        arrays = sample_batch(self.model, self.workload.batch, self.workload.length)
        return {
            name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=rows)
            for name, array in arrays.items()
        }

    @property
    def has_loss(self) -> bool:
        return "labels" in self.batch or bool(self.model.whole_batch_loss)

    def stored_bytes(self) -> dict[str, int]:
        state = jax.tree.leaves(self.optimizer)
        if self.workload.offload_optimizer:  # an absent device's shardings show no memory kind
            state = [array for array in state if not is_offloaded(array)]
        return {
            "parameter_bytes": _bytes_per_device(nnx.state(self.model, nnx.Param)),
            "optimizer_bytes": _bytes_per_device(state),
        }

    def check_batch(self) -> None:
        """Raises if the model refuses the batch, such as one longer than its position table."""

        def prepare(batch: _Batch) -> None:
            self.model.prepare(**batch, **self.model.sample_switches())

        jax.eval_shape(prepare, self.batch)

    @property
    def _objective(self) -> dict[str, Any]:
        return {"wrt": self.wrt, "loss_fn": None if self.has_loss else _stand_in_loss}

    def needed_flops(self) -> int:
        batch = self.batch | self.model.sample_switches()
        return flops_per_step(self.model, batch, **self._objective)

    def traced(self) -> jax.stages.Traced:
        options = self._objective
        options.update(microbatches=self.choice.microbatches, gather_once=self.choice.gather_once)

        @jit
        def step(model: PretrainedModel, optimizer: nnx.Optimizer, batch: _Batch) -> jax.Array:
            loss, grads = value_and_grad(model, batch | self.model.sample_switches(), **options)
            optimizer.update(model, grads)
            return loss

        with jax.default_matmul_precision(None):
            return step.trace(self.model, self.optimizer, self.batch)


def compile_quickly(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    # Matrix products go to cuBLAS: generating them is slow, and changes no collective.
    # Nor are fusions compiled on trial, since there is no GPU to time them on.
    skipped = ("xla_gpu_enable_triton_gemm", "xla_gpu_experimental_enable_fusion_autotuner")
    return lowered.compile(dict.fromkeys(skipped, False))


def _stand_in_loss(output: PyTree[jax.Array], _: _Batch) -> tuple[jax.Array | int, int]:
    """For a model with no loss. It reads every output, so the compiler drops no layer."""
    floats = [leaf for leaf in jax.tree.leaves(output) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return sum(jnp.square(leaf.astype(jnp.float32)).sum() for leaf in floats), 1


def _bytes_per_device(tree: PyTree[jax.ShapeDtypeStruct]) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )
