"""Whole models with random weights, in bfloat16 over float32 parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
import transformers
from flax import nnx

import jaxshard as js
from benchmarks.contest import UnavailableError
from benchmarks.cpu.rows import NO_DROPOUT, QWEN
from benchmarks.gpu.devices import pytorch
from jaxshard.models.samples import sample_batch
from jaxshard.weights.load import abstract_model


class Job(NamedTuple):
    """A decoder's train step, or an image encoder's forward pass."""

    architecture: str
    fields: dict[str, Any]
    batch: int
    length: int = 0

    @property
    def config(self) -> Any:
        kind = {"GPT2": "GPT2Config", "Qwen": "Qwen2Config", "SamV": "SamVisionConfig"}
        config = getattr(transformers, kind[self.architecture[:4]])
        return config(**self.fields, architectures=[self.architecture])

    def inputs(self) -> dict[str, Any]:
        return sample_batch(abstract_model(self.config), self.batch, self.length)

    def flops(self) -> float:
        """Of the matrix products that the mathematics needs, with no recomputation."""
        config = self.config
        width, layers = config.hidden_size, config.num_hidden_layers
        if self.length:
            weights = js.summary(abstract_model(config)).parameters  # the embedding is the head
            return 6 * self.batch * self.length * (weights + layers * self.length * width)
        tokens, wide = (
            (config.image_size // config.patch_size) ** 2,
            len(config.global_attn_indexes),
        )
        keys = wide * tokens + (layers - wide) * config.window_size**2
        return 2 * self.batch * tokens * (12 * layers * width**2 + 2 * keys * width)


_QWEN_HALF_B = QWEN | {"num_hidden_layers": 24, "vocab_size": 151_936, "tie_word_embeddings": True}
TIMED = {
    "GPT-2 train step, 8 x 1,024": Job("GPT2LMHeadModel", NO_DROPOUT, 8, 1024),
    "Qwen2.5-0.5B train step, 2 x 2,048": Job("Qwen2ForCausalLM", _QWEN_HALF_B, 2, 2048),
    "SAM ViT-B encoder, 4 images": Job("SamVisionModel", {}, 4),
}
_TINY = {"n_embd": 16, "n_head": 1, "n_layer": 1, "vocab_size": 64, "bos_token_id": 0}
SMOKE = {"smoke": Job("GPT2LMHeadModel", NO_DROPOUT | _TINY | {"eos_token_id": 0}, 1, 8)}


def timed(job: Job, attention: str, repeats: int) -> Callable[[], None]:
    if attention == "pytorch":
        return _timed_in_pytorch(job, repeats)
    try:
        model = js.from_config(job.config, rngs=nnx.Rngs(0), dtype="bfloat16", attention=attention)
    except ValueError as error:
        raise (UnavailableError(error) if "Cannot use" in str(error) else error) from None
    batch = js.shard_batch(job.inputs(), None)
    optimizer = nnx.Optimizer(model, optax.adamw(1e-5), wrt=nnx.Param) if job.length else None

    @nnx.jit(donate_argnums=(0, 1))
    def train(model: Any, optimizer: Any, batch: Any) -> jax.Array:
        loss, grads = js.value_and_grad(model, batch)
        optimizer.update(model, grads)
        return loss

    def work() -> None:
        for _ in range(repeats):
            result = train(model, optimizer, batch) if optimizer else model(**batch)[0]
        jax.block_until_ready(result)

    return work


def _timed_in_pytorch(job: Job, repeats: int) -> Callable[[], None]:
    torch, device, wait = pytorch()
    with torch.device(device):
        model = getattr(transformers, job.architecture)(job.config).train(bool(job.length))
    batch = {name: torch.tensor(array, device=device) for name, array in job.inputs().items()}
    batch = {name: array.long() if job.length else array for name, array in batch.items()}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def work() -> None:
        for _ in range(repeats):
            with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(model.training):
                output = model(**batch)
            if model.training:
                output.loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        wait()

    return work
