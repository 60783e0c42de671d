"""The benchmark's jobs are the same work in jaxshard and in PyTorch, at their published widths."""

import jax
import numpy as np
import pytest

import jaxshard as js
from benchmarks.contest import UnavailableError
from benchmarks.gpu import in_jaxshard, in_pytorch, jobs
from tests.support import adapters, assert_close, oracle, wide_but

ON_GPU = jax.default_backend() == "gpu"
CASES = list(jobs.ALL)[not ON_GPU :]  # the first two are alike when tiny
TOLERANCE = 5e-2  # of bfloat16 beside float32

pytestmark = pytest.mark.oracle


def shallow(job):
    """PyTorch computes in float32 on the CPU, so there are few layers and tokens."""
    if not ON_GPU:
        return jobs.tiny(job)
    fields = job.fields | {"num_hidden_layers": 2}
    if job.architecture == jobs.SAM:
        return job._replace(fields=fields | {"global_attn_indexes": [1]}, batch=1)
    return job._replace(fields=fields | {"vocab_size": 4096}, batch=2, length=min(job.length, 256))


def joined(arrays, names):
    return np.concatenate([np.ravel(arrays[name]) for name in names])


@pytest.mark.parametrize("attention", ["auto", "hopper"] if ON_GPU else ["auto"])
@pytest.mark.parametrize("case", wide_but(["Qwen2.5-0.5B, 8 x 2,048 packed"], CASES))
def test_it_matches_pytorch(case, attention):
    import torch

    job = shallow(jobs.ALL[case])
    try:
        model = in_jaxshard.build(job, attention)
    except UnavailableError as reason:
        pytest.skip(str(reason))
    reference = oracle.randomise(in_pytorch.build(job, torch.float32), job.config.hidden_size**-0.5)
    for weight in reference.parameters():
        weight.data = weight.data.bfloat16().float()  # so that both hold the same values
    weights = {adapters.our_name(n): w.detach() for n, w in reference.named_parameters()}
    js.load_state_dict(model, weights)
    batch, their_batch = job.inputs(), in_pytorch.inputs(job)
    if job.trains:
        loss, grads = js.value_and_grad(model, batch, wrt=in_jaxshard.trained(job))
        their_loss, expected = adapters.loss_and_grads(
            reference, their_batch | {"use_cache": False}
        )
        grads = js.state_dict(grads)
        assert grads.keys() == expected.keys()
        assert_close((loss, joined(grads, grads)), (their_loss, joined(expected, grads)), TOLERANCE)
    elif job.new_tokens:
        ids, found, _ = in_jaxshard.decode(job, model, batch["input_ids"], output_log_probs=True)
        logits = oracle.numpy(oracle.call(reference, {"input_ids": ids.astype("int64")}).logits)
        scores = np.asarray(jax.nn.log_softmax(logits[:, job.length - 1 : -1]))
        expected = np.take_along_axis(scores, ids[:, job.length :, None], 2)[..., 0]
        uniform = np.log(job.config.vocab_size)  # which is most of a random model's
        assert_close(found + uniform, expected + uniform, TOLERANCE)
    else:
        expected = oracle.numpy(oracle.call(reference, their_batch)[0])
        assert_close(model(**batch)[0], expected, TOLERANCE)
