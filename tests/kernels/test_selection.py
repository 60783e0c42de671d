"""A new kernel, or a new platform's back end, needs only a declaration."""

import math
from typing import NamedTuple

import jax
import pytest

from jaxshard.kernels.requirements import Target
from jaxshard.kernels.selection import Backend, Kernel

pytestmark = [pytest.mark.usefixtures("new_process"), pytest.mark.filterwarnings("error")]


class Spec(NamedTuple):
    dtype: str


def square_root(*entries, **declared):
    def self_test(function, target, spec):
        return abs(function(4.0) - 2)

    backends = [Backend(e, e, self_test, **{"platform": "cpu"} | declared) for e in entries]
    kernel = Kernel("square root", backends, "No root on this {device} ({reasons}).")
    return kernel.choose(Target.of(jax.devices()[0]), Spec("float32"))


def test_the_first_back_end_that_imports_and_is_right_is_taken():
    with pytest.warns(UserWarning, match="'math:exp' square root failed its self-test") as caught:
        chosen = square_root("absent:sqrt", "math:exp", "math:sqrt", "math:log2")
    assert chosen.load() is math.sqrt and len(caught) == 1


@pytest.mark.parametrize("check", ["requires", "avoided"])
def test_the_fallback_warning_gives_each_reason_once(check):
    with pytest.warns(UserWarning, match=r"No root on this cpu \(math:sqrt, math:log2: too old\)"):
        assert square_root("math:sqrt", "math:log2", **{check: lambda *_: "too old"}) is None


def test_a_platform_with_no_back_end_falls_back_in_silence():
    assert square_root("math:sqrt", platform="tpu") is None
