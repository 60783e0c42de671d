"""Whole models with random weights, in bfloat16 over float32 parameters but for decoding."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import transformers
from flax import nnx

import jaxshard as js
from benchmarks.contest import UnavailableError
from benchmarks.cpu.rows import NO_DROPOUT, QWEN
from benchmarks.gpu.devices import pytorch
from jaxshard.models.samples import sample_batch
from jaxshard.trees import map_variables
from jaxshard.weights.load import abstract_model


class Job(NamedTuple):
    """A decoder's train step or its decoding after a prompt, or an image encoder's forward pass."""

    architecture: str
    fields: dict[str, Any]
    batch: int
    length: int = 0
    new_tokens: int = 0

    @property
    def trains(self) -> bool:
        return bool(self.length) and not self.new_tokens

    @property
    def tokens(self) -> int:
        return self.batch * (self.new_tokens or self.length)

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
            total = self.length + self.new_tokens
            return (
                (6 if self.trains else 2) * self.batch * total * (weights + layers * total * width)
            )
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
    "Qwen2.5-0.5B decoding, 8 x 32": Job("Qwen2ForCausalLM", _QWEN_HALF_B, 8, 128, 32),
    "SAM ViT-B encoder, 4 images": Job("SamVisionModel", {}, 4),
}
_TINY: Any = {"n_embd": 16, "n_head": 1, "n_layer": 1, "vocab_size": 64, "bos_token_id": 0}
_TINY |= NO_DROPOUT | {"eos_token_id": 0}
SMOKE = {
    "smoke": Job("GPT2LMHeadModel", _TINY, 1, 8),
    "smoke decoding": Job("GPT2LMHeadModel", _TINY, 1, 8, 2),
}
TOLERANCE = 5e-2  # of bfloat16 beside float32, through all the layers


def _model(job: Job, attention: str) -> Any:
    options: Any = {"dtype": "bfloat16", "param_dtype": "bfloat16" if job.new_tokens else "float32"}
    try:
        model = js.from_config(job.config, rngs=nnx.Rngs(0), attention=attention, **options)
    except ValueError as error:
        raise (UnavailableError(error) if "Cannot use" in str(error) else error) from None
    random = np.random.default_rng(0)

    def disturbed(variable: nnx.Variable) -> jax.Array:
        """Biases and SAM's weights start at zero or near it, which would hide mistakes."""
        value = variable.get_value()
        if float(value.std()) > 1e-3:
            return value
        return value + (0.02 * random.standard_normal(value.shape, "f")).astype(value.dtype)

    nnx.update(model, map_variables(disturbed, nnx.state(model, nnx.Param)))
    return model


def _decode(job: Job, generate: Any, ids: Any, **more: Any) -> Any:
    return generate(ids, max_new_tokens=job.new_tokens, min_new_tokens=job.new_tokens, **more)


def checked(job: Job, attention: str) -> Callable[[], float]:
    """The work gives the timed model's relative error on one row, beside PyTorch in float32."""
    job = job._replace(batch=1)
    (torch, device, _), model, batch = pytorch(), _model(job, attention), job.inputs()
    with tempfile.TemporaryDirectory() as folder:
        js.save_pretrained(model, folder)
        kind = getattr(transformers, job.architecture)
        theirs = kind.from_pretrained(folder, dtype=torch.float32).to(device)

    def compared() -> list[tuple[Any, Any]]:
        if job.new_tokens:
            generate = functools.partial(js.generate, model)
            ids, log_probs, _ = _decode(job, generate, batch["input_ids"], output_log_probs=True)
            ids = torch.tensor(ids, device=device).long()
            scores = theirs(ids).logits[:, job.length - 1 : -1].log_softmax(-1)
            expected = scores.gather(2, ids[:, job.length :, None])[..., 0]
            # Less a uniform guess's, which is most of a random model's.
            offset = float(np.log(job.config.vocab_size))
            return [(log_probs + offset, expected + offset)]
        output = theirs(**_tensors(torch, device, batch))
        if not job.trains:
            return [(model(**batch)[0], output[0])]
        output.loss.backward()
        grads = js.state_dict(js.value_and_grad(model, batch)[1])
        return [(grads[name], weight.grad) for name, weight in theirs.named_parameters()]

    def work() -> float:
        pairs = [(np.asarray(a, "f"), b.detach().cpu().numpy()) for a, b in compared()]
        norm = np.linalg.norm
        return float(norm([norm(a - b) for a, b in pairs]) / norm([norm(b) for _, b in pairs]))

    return work


def timed(job: Job, attention: str, repeats: int) -> Callable[[], None]:
    if attention == "pytorch":
        return _timed_in_pytorch(job, repeats)
    model, batch = _model(job, attention), js.shard_batch(job.inputs(), None)
    optimizer = nnx.Optimizer(model, optax.adamw(1e-5), wrt=nnx.Param) if job.trains else None

    # `nnx.jit` would keep the host longer than these steps keep a GPU.
    @functools.partial(jax.jit, donate_argnums=(0, 1), compiler_options=js.compiler_options())
    def train(model: Any, optimizer: Any, batch: Any) -> tuple[Any, Any, jax.Array]:
        loss, grads = js.value_and_grad(model, batch)
        optimizer.update(model, grads)
        return model, optimizer, loss

    def once() -> Any:
        nonlocal model, optimizer
        if job.new_tokens:
            return _decode(job, functools.partial(js.generate, model), batch["input_ids"])
        if not job.trains:
            return model(**batch)[0]
        model, optimizer, loss = train(model, optimizer, batch)
        return loss

    def work() -> None:
        jax.block_until_ready([once() for _ in range(repeats)])

    return work


def _tensors(torch: Any, device: str, batch: dict[str, Any]) -> dict[str, Any]:
    wide = {name: a.astype("int64") if a.dtype.kind == "i" else a for name, a in batch.items()}
    return {name: torch.tensor(array, device=device) for name, array in wide.items()}


def _timed_in_pytorch(job: Job, repeats: int) -> Callable[[], None]:
    torch, device, wait = pytorch()
    with torch.device(device):
        model = getattr(transformers, job.architecture)(job.config).train(job.trains)
    model.to(torch.bfloat16 if job.new_tokens else torch.float32)
    batch = _tensors(torch, device, job.inputs())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def once() -> None:
        if job.new_tokens:
            _decode(job, model.generate, batch["input_ids"], pad_token_id=0)
            return
        with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(job.trains):
            output = model(**batch)
        if job.trains:
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def work() -> None:
        for _ in range(repeats):
            once()
        wait()

    return work
