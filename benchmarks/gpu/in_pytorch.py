"""The jobs in PyTorch: transformers with SDPA, PEFT, bfloat16 autocast and fused AdamW."""

from __future__ import annotations

import gc
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import transformers

from benchmarks.contest import UnavailableError
from benchmarks.gpu.devices import pytorch
from benchmarks.gpu.jobs import Job

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch import dtype as DType

MODES = ("eager", "compiled")


def build(job: Job, dtype: DType) -> nn.Module:
    kind = getattr(transformers, job.architecture)
    model = kind._from_config(job.config, dtype=dtype, attn_implementation="sdpa")
    if job.lora:
        import peft

        adapters = peft.LoraConfig(r=job.lora, lora_alpha=2 * job.lora, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    return model.train(job.trains)


def inputs(job: Job) -> dict[str, np.ndarray]:
    """Adapts packed rows: transformers finds documents by position, and its loss ignores them."""
    batch = job.inputs()
    if (segments := batch.pop("segment_ids", None)) is not None:
        places, starts = np.arange(job.length), np.diff(segments, prepend=0) != 0
        batch["position_ids"] = places - np.maximum.accumulate(places * starts, 1)
        batch["labels"] = np.where(starts, -100, batch["labels"])
    return {name: a.astype("int64") if a.dtype.kind == "i" else a for name, a in batch.items()}


def timed(job: Job, mode: str, repeats: int) -> Callable[[], dict[str, float | None]]:
    torch, device, wait = pytorch()
    with torch.device(device):
        model = build(job, getattr(torch, job.param_dtype))
    batch = {name: torch.tensor(array, device=device) for name, array in inputs(job).items()}
    once = (_TrainStep if job.trains else _inference)(torch, job, model, batch, mode == "compiled")

    def work() -> dict[str, float | None]:
        last = [once() for _ in range(repeats)][-1]
        wait()
        figures = {"device_bytes": torch.cuda.max_memory_allocated() if device == "cuda" else None}
        if isinstance(once, _TrainStep):
            figures |= {"loss": float(last), "microbatches": once.parts}
            figures |= {"recomputes": model.is_gradient_checkpointing}
        return figures

    return work


def _inference(
    torch: ModuleType, job: Job, model: nn.Module, batch: dict[str, Tensor], compiles: bool
) -> Callable:
    if not job.new_tokens:
        for layer in model.vision_encoder.layers if compiles else ():
            layer.compile()
        pixels = batch["pixel_values"].to(model.dtype)
        return torch.no_grad()(lambda: model(pixels)[0])
    options: dict[str, int | str] = {
        "max_new_tokens": job.new_tokens,
        "min_new_tokens": job.new_tokens,
    }
    if compiles:
        if model.device.type != "cuda":
            raise UnavailableError("transformers compiles its decoding on a GPU only")
        options["cache_implementation"] = "static"
    return lambda: model.generate(batch["input_ids"], pad_token_id=0, **options)


class _TrainStep:
    """A train step that accumulates gradients over the fewest microbatches that fit on the GPU.

    If a single row does not fit, it recomputes the layers too.
    """

    def __init__(
        self,
        torch: ModuleType,
        job: Job,
        model: nn.Module,
        batch: dict[str, Tensor],
        compiles: bool,
    ) -> None:
        self.torch, self.model, self.batch = torch, model, batch
        self.parts = job.batch if job.remat else 1  # each try that fails would compile anew
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(weights, 1e-5, fused=True)
        if compiles:  # each layer and the loss, as torchtitan does, so one layer's code serves all
            inner = model.get_base_model() if hasattr(model, "peft_config") else model
            for layer in (*inner.model.layers, inner.model.norm):
                layer.compile(dynamic=False)
            inner.loss_function = torch.compile(inner.loss_function, dynamic=False)

    def __call__(self) -> Tensor:
        while True:
            try:
                return self._step()
            except self.torch.OutOfMemoryError:
                if self.model.is_gradient_checkpointing:
                    raise
            if self.parts < len(self.batch["labels"]):
                self.parts *= 2
            else:
                self.model.gradient_checkpointing_enable({"use_reentrant": False})
            self.optimizer.zero_grad()
            gc.collect()
            self.torch.cuda.empty_cache()

    def _step(self) -> Tensor:
        total, count = 0, (self.batch["labels"][:, 1:] != -100).sum()
        for arrays in zip(*(array.chunk(self.parts) for array in self.batch.values()), strict=True):
            part = dict(zip(self.batch, arrays, strict=True))
            with self.torch.autocast(count.device.type, self.torch.bfloat16):
                loss = self.model(**part, use_cache=False, num_items_in_batch=count).loss
            loss.backward()
            total += loss.detach()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total
