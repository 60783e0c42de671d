"""What reaches cuDNN: checked with XLA in its place, and compiled for an H100."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshard as js
from tests.support import assert_close, h100, mesh_of
from tests.support.attention import ALL, case, run

FACTORS = js.FactoredBias(*np.random.default_rng(0).normal(size=(2, 2, 2, 25, 5)).astype("f"))


@pytest.mark.parametrize(
    ("call", "mesh"),
    [
        (case(9, 9, 12, features="causal"), None),
        (case(5, 9, 8, features="causal"), None),
        (case(33, 33, 8, (4, 2), features=ALL, bias=(1, 4, 33, 33)), "data=2,context=1,tensor=2"),
        ((case(25, 25, 8)[0], {"bias": FACTORS, "causal": True}), None),
    ],
)
def test_masks_and_biases(call, mesh):
    arrays, options = [array.astype("bfloat16") for array in call[0]], call[1]
    found = run(*arrays, implementation="cudnn", mesh=mesh_of(mesh), **options)
    expected = run(*(a.astype("f") for a in arrays), implementation="reference", **options)
    assert_close(found, expected, float(jnp.finfo("bfloat16").eps))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout_rate": 0.1, "dropout_key": np.zeros(2, "uint32")}, "its dropout"),
        ({"mesh": "context=2"}, "context axis"),
        ({"interpret": False}, "needs an NVIDIA GPU"),
    ],
)
def test_refusals(options, message):
    q = np.ones((1, 4, 1, 8), "float16")
    options = {"interpret": True} | options | {"mesh": mesh_of(options.get("mesh"))}
    with pytest.raises(ValueError, match=message):
        js.flash_attention(q, q, q, implementation="cudnn", **options)


@pytest.mark.h100
@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="its cuDNN compiler wants a device")
@pytest.mark.parametrize(("masked", "kernel"), [(False, "Softmax"), (True, "ScaleBiasSoftmax")])
def test_it_compiles_in_a_pipeline_stage_at_an_odd_length(masked, kernel):
    program = h100.attention_by_stage("cudnn", masked, tensor=2)
    assert f"fmha{kernel}Backward" in program.as_text()
    assert h100.collectives(program) == []
