"""The time that attention's forward kernel states to XLA's scheduler."""

import re

import jax
import pytest

import jaxshard as js
from tests.support import h100

pytestmark = [pytest.mark.h100, pytest.mark.wide, pytest.mark.slow]


@pytest.mark.parametrize(
    ("name", "window"), [("triton", None), ("triton", 512), ("hopper", None), ("mma", None)]
)
def test_only_the_forward_kernel_states_its_time(name, window):
    mesh = h100.mesh(data=8)
    q = h100.array(mesh, (8, 4096, 8, 128), "bfloat16", "data")

    def loss(q):
        out = js.flash_attention(
            q, q, q, causal=True, window=window, implementation=name, mesh=mesh
        )
        return out.astype("f").sum()

    text = h100.compiled(jax.grad(loss), q).as_text()
    stated = re.findall(r'custom-call\(.*latency_metadata="(\d+)"', text)
    assert list(map(int, stated)) == [4 * 4096 * 8 * 128 * (window or 2048) // 700_000]
