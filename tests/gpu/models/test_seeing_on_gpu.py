"""The models that see, beside PyTorch on the CPU: gradients of a padded batch, and decoding."""

import jax
import numpy as np
import pytest

import jaxshard as js
from tests.support import assert_close, loss_and_grads, oracle
from tests.support.seeing import QWEN2_5, QWEN3, QWEN3_5, SMOLVLM, prompts_of, seeing_batch

pytestmark = [pytest.mark.wide, pytest.mark.oracle]

TYPES = [("float32", 1e-4), ("bfloat16", 5e-2)]
# Some outputs of a tiny random DeltaNet are nearly zero, and their norm would magnify any rounding.
FAMILIES = {SMOLVLM: {}, QWEN2_5: {}, QWEN3: {}, QWEN3_5: {"rms_norm_eps": 0.1}}


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize("architecture", FAMILIES)
def test_gradients(architecture, dtype, tolerance):
    """Those of the tower and of the rest, each as a whole: a key's bias holds only rounding."""
    theirs, folder = oracle.checkpoint(architecture, text=FAMILIES[architecture])
    model, batch = js.from_pretrained(folder, dtype=dtype), seeing_batch(architecture)

    def joined(loss, grads):
        parts = ([grads[n].ravel() for n in sorted(grads) if ("vis" in n) == k] for k in (0, 1))
        return loss, *map(np.concatenate, parts)

    found = loss_and_grads(model, js.pad_batch(batch, model, length=32, image_tokens=20))
    assert_close(joined(*found), joined(*oracle.loss_and_grads(theirs, batch)), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize("architecture", [SMOLVLM, QWEN3])
def test_decoding(architecture, dtype, tolerance):
    theirs, folder = oracle.checkpoint(architecture)
    prompts = prompts_of(seeing_batch(architecture, [[(1, 3, 2), (2, 1, 2)]]))
    options = {"max_new_tokens": 6, "eos_token_id": [], "suppress_tokens": [99, 100]}
    model = js.from_pretrained(folder, dtype=dtype)
    ids, log_probs, _ = js.generate(model, **prompts, output_log_probs=True, **options)
    whole = prompts | {"input_ids": ids.astype("int64"), "attention_mask": np.ones_like(ids)}
    if "mm_token_type_ids" in whole:
        whole["mm_token_type_ids"] = np.pad(whole["mm_token_type_ids"], ((0, 0), (0, 6)))
    logits = oracle.numpy(oracle.call(theirs, whole).logits)[:, -7:-1]
    scores = np.asarray(jax.nn.log_softmax(logits))
    assert_close(log_probs, np.take_along_axis(scores, ids[:, -6:, None], 2)[..., 0], tolerance)
