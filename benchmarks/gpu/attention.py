"""Times each back end of attention beside PyTorch's SDPA."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxshard as js
from benchmarks.contest import UnavailableError
from benchmarks.gpu.devices import pytorch

if TYPE_CHECKING:
    from torch import Tensor


class Call(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    size: int
    features: str = ""
    dtype: str = "bfloat16"

    def flops(self, backward: bool) -> float:
        """The backward pass counts as 2.5 forward passes, and a causal call as half."""
        forward = 4 * self.batch * self.heads * self.queries * self.keys * self.size
        return forward * (2.5 if backward else 1) / (2 if "causal" in self.features else 1)

    def arrays(self, draw: Callable) -> list[Any]:
        """Draws q, k, v and the bias, then the output's gradient."""
        q = (self.batch, self.queries, self.heads, self.size)
        k = (self.batch, self.keys, self.kv_heads, self.size)
        bias = None
        if "factored" in self.features:
            shape = (self.batch, self.heads, self.queries, round(self.keys**0.5))
            bias = js.FactoredBias(draw(shape), draw(shape))
        return [draw(q), draw(k), draw(k), bias, draw(q)]

    def attend(
        self,
        implementation: str,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        bias: js.FactoredBias | None,
    ) -> jax.Array:
        causal, interpret = "causal" in self.features, jax.default_backend() != "gpu"
        try:
            return js.flash_attention(
                q,
                k,
                v,
                bias=bias,
                causal=causal,
                implementation=implementation,
                interpret=interpret,
            )
        except ValueError as error:
            raise (UnavailableError(error) if "Cannot use" in str(error) else error) from None


TIMED = {
    "4,096 x 128": Call(4, 4096, 4096, 16, 16, 128),
    "4,096 x 128, causal": Call(4, 4096, 4096, 16, 16, 128, "causal"),
    "4,096 x 64": Call(4, 4096, 4096, 16, 16, 64),
    "SAM ViT-H's bias": Call(1, 4096, 4096, 16, 16, 80, "factored"),
}
SMOKE = {"smoke": Call(1, 16, 16, 1, 1, 16, "causal")}


def timed(call: Call, implementation: str, backward: bool, repeats: int) -> Callable[[], None]:
    if implementation == "sdpa":
        return _timed_in_pytorch(call, backward, repeats)
    keys = iter(jax.random.split(jax.random.key(0), 8))
    *inputs, d_out = call.arrays(lambda shape: jax.random.normal(next(keys), shape, call.dtype))

    forward = functools.partial(call.attend, implementation)
    step: Callable = jax.jit(forward)
    if backward:
        step = jax.jit(lambda pull_back, d_out: pull_back(d_out))
        inputs = [jax.jit(lambda *inputs: jax.vjp(forward, *inputs)[1])(*inputs), d_out]

    def work() -> None:
        for _ in range(repeats):
            result = step(*inputs)
        jax.block_until_ready(result)

    return work


def _timed_in_pytorch(call: Call, backward: bool, repeats: int) -> Callable[[], None]:
    torch, device, wait = pytorch()
    kind = getattr(torch, jnp.dtype(call.dtype).name)
    q, k, v, bias, d_out = call.arrays(lambda shape: torch.randn(shape, dtype=kind, device=device))
    inputs = [array.requires_grad_(backward) for array in (q, k, v, *(bias or ()))]

    def forward() -> "Tensor":
        dense = bias and (bias.rows[..., None] + bias.columns[..., None, :]).flatten(3)
        return torch.nn.functional.scaled_dot_product_attention(
            *(array.transpose(1, 2) for array in (q, k, v)),
            attn_mask=dense,
            is_causal="causal" in call.features,
        ).transpose(1, 2)

    out = forward()

    def work() -> None:
        for _ in range(repeats):
            if backward:
                torch.autograd.grad(out, inputs, d_out, retain_graph=True)
            else:
                forward()
        wait()

    return work
