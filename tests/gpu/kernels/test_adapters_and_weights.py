"""The kernels behind an MLP's adapters and behind 4-bit weights, on this device."""

import jax
import pytest

from jaxshard.kernels.lora_activation.backends import LORA_ACTIVATION
from jaxshard.kernels.lora_activation.spec import ActivationSpec
from jaxshard.kernels.quantized_dot.backends import QUANTIZED_DOT
from jaxshard.kernels.quantized_dot.spec import QuantizedDotSpec
from jaxshard.layers.mlp import ACTIVATIONS

LEVELS = tuple(n / 8 for n in range(-7, 9))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("kernel", "spec"),
    [
        (LORA_ACTIVATION, ActivationSpec("bfloat16", jax.nn.silu, True, 32, 0.1)),
        (LORA_ACTIVATION, ActivationSpec("bfloat16", ACTIVATIONS["gelu_new"], False, 16, 0, 64)),
        (LORA_ACTIVATION, ActivationSpec("float16", jax.nn.relu, False, 16, 0)),
        (LORA_ACTIVATION, ActivationSpec("bfloat16", jax.nn.silu, True, 16, 0, whole_tiles=True)),
        (QUANTIZED_DOT, QuantizedDotSpec("bfloat16", "bfloat16", LEVELS, 64)),
        (QUANTIZED_DOT, QuantizedDotSpec("float16", "float32", LEVELS, 64, 64, 64)),
    ],
)
def test_errors_are_those_of_rounding(kernel, spec):
    assert 0 < kernel["triton"].error(jax.devices()[0], spec) < 2**-7
