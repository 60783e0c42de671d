import dataclasses
import functools

import pytest

from jaxshard.kernels import selection
from jaxshard.kernels.attention.backends import ATTENTION
from jaxshard.kernels.ragged_dot.backends import RAGGED_DOT


@pytest.fixture
def new_process():
    """Forgets the self-tests and warnings so far. Call it to forget them again."""

    def forget():
        selection._passes_self_test.cache_clear()
        selection.warn_once.cache_clear()

    forget()
    yield forget
    forget()


@pytest.fixture
def errors(monkeypatch):
    """Replaces the self-tests by this table of each back end's error, which by default is zero."""
    found = {}
    monkeypatch.setattr(selection.Backend, "error", lambda self, *_: found.get(self.name, 0.0))
    return found


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    """Makes the GPU's back ends the candidates on a CPU, where their self-tests interpret them."""
    for kernel in (ATTENTION, RAGGED_DOT):
        on_cpu = functools.partial(dataclasses.replace, platform="cpu")
        moved = [on_cpu(b) if b.platform == "gpu" else b for b in kernel.backends]
        monkeypatch.setattr(kernel, "backends", moved)
