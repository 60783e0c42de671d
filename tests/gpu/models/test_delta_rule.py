"""The delta rule's kernels beside the recurrence, and Qwen3.5 beside PyTorch on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshard as js
from jaxshard.kernels.delta_rule import backends
from jaxshard.kernels.delta_rule.backends import DELTA_RULE
from jaxshard.kernels.delta_rule.recurrence import RuleSpec
from jaxshard.kernels.requirements import Target
from tests.support import assert_close, loss_and_grads, oracle, text_batch

pytestmark = pytest.mark.wide

ON_GPU = jax.default_backend() == "gpu"
SPECS = [RuleSpec("bfloat16", 24, 40)]
if ON_GPU:
    SPECS += [RuleSpec("bfloat16"), RuleSpec("float16"), RuleSpec("bfloat16", 128, 256)]
TYPES = [("float32", 1e-4), ("bfloat16", 5e-2)]
# Some outputs of tiny random heads are nearly zero, and their norm would magnify any rounding.
STEADY = {"rms_norm_eps": 0.1}
# With all experts chosen, rounding decides no choice.
ALL_EXPERTS = {"num_experts_per_tok": 5, "moe_intermediate_size": 16}  # PyTorch wants 16 bytes
FAMILIES = {"Qwen3_5ForCausalLM": {}, "Qwen3_5MoeForCausalLM": ALL_EXPERTS}


def device_for(spec):
    if reason := DELTA_RULE["triton"].unsupported(Target.of(jax.devices()[0]), spec):
        pytest.skip(reason)
    return jax.devices()[0]


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_the_kernels_and_their_gradients(spec):
    assert DELTA_RULE["triton"].error(device_for(spec), spec) < 2 * jnp.finfo(spec.dtype).eps


def test_a_long_row_gives_the_same_bits_twice():
    spec, length = (RuleSpec(), 8192) if ON_GPU else (SPECS[0], 70)
    inputs, run = (
        backends.sample(spec, length),
        jax.jit(backends.results_and_gradients, static_argnums=0),
    )
    kernels, loop = (backends.choose(name, device_for(spec), spec) for name in ("triton", "xla"))
    assert_close(run(kernels, *inputs), run(loop, *inputs), 2**-6)
    assert_close(run(kernels, *inputs), run(kernels, *inputs), 0)


@pytest.mark.oracle
@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize("architecture", FAMILIES)
def test_the_loss_and_the_gradients(architecture, dtype, tolerance):
    theirs, folder = oracle.checkpoint(architecture, **STEADY, **FAMILIES[architecture])
    batch = text_batch(4, 150)
    found = loss_and_grads(js.from_pretrained(folder, dtype=dtype), batch)
    assert_close(found, oracle.loss_and_grads(theirs, batch), tolerance)


@pytest.mark.oracle
@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
def test_decoding_continues_from_the_prompt_s_state(dtype, tolerance):
    theirs, folder = oracle.checkpoint("Qwen3_5ForCausalLM", **STEADY)
    prompts, options = text_batch(2, 70)["input_ids"], {"max_new_tokens": 8, "eos_token_id": []}
    model = js.from_pretrained(folder, dtype=dtype)
    ids, log_probs, _ = js.generate(model, prompts, output_log_probs=True, **options)
    logits = oracle.numpy(oracle.call(theirs, {"input_ids": ids.astype("int64")}).logits)
    scores = np.asarray(jax.nn.log_softmax(logits[:, 69:-1]))
    assert_close(log_probs, np.take_along_axis(scores, ids[:, 70:, None], 2)[..., 0], tolerance)
