"""Padding inside a row, as `generate` leaves it between a right-padded prompt and its answer."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxshard as js
from jaxshard.layers.positions import positions_from
from jaxshard.models.next_token import at_labels, targets_from
from tests.support import CONTEXT, VOCAB, assert_close, mesh_of, oracle, tiny, wide

SLIDING = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
ROW = st.lists(st.tuples(st.booleans(), st.integers(0, 2)), min_size=7, max_size=7)


@settings(max_examples=200)
@given(ROW, st.booleans())
def test_each_label_follows_the_last_real_token_of_its_document(row, packed):
    mask, segments = np.array(row).T[:, None]
    mask, segments, labels = mask == 1, np.sort(segments)[:, ::-1], np.arange(7)[None]
    targets = np.array(targets_from(labels, mask, segments if packed else None))[0]
    real, expected = np.flatnonzero(mask), {}
    counted = [*real, *range(real[-1] + 1, 7)] if len(real) else []  # as transformers, on the right
    for before, label in itertools.pairwise(counted):
        if not packed or segments[0, before] == segments[0, label] != 0:
            expected[before] = label
    assert {t: label for t, label in enumerate(targets[1:]) if label != -100} == expected
    positions = np.array(positions_from(7, mask, segments if packed else None))[0]
    for t in real:
        assert positions[t] == (mask & ((segments == segments[0, t]) | (not packed)))[0, :t].sum()
    returned = at_labels(np.maximum(targets, 0)[None], mask)[0]
    assert returned.tolist() == [t * (t in expected.values()) for t in range(7)]


def test_scoring_generated_text_gives_what_the_sampler_said():
    model = tiny("Qwen2ForCausalLM", config=SLIDING)
    prompts, mask = np.arange(3, 13).reshape(2, 5), np.arange(5) < np.array([[2], [5]])
    ids, said, _ = js.generate(
        model, prompts, mask, max_new_tokens=4, eos_token_id=None, output_log_probs=True
    )
    mask = np.pad(mask, ((0, 0), (0, 4)), constant_values=True)
    scored = jax.jit(lambda model: model(ids, mask, labels=ids).token_log_probs)(model)
    assert_close(scored[:, 5:], said, 1e-5)
    assert not scored[~mask].any()


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("mesh", "options", "microbatches"),
    [(CONTEXT, {}, 1), wide("pipeline=2,context=2,tensor=2", {"sequence_parallel": True}, 2)],
)
@pytest.mark.wide
def test_gaps_across_shards_give_the_gradients_of_the_text_without_them(
    mesh, options, microbatches
):
    import torch

    theirs, folder = oracle.checkpoint("Qwen2ForCausalLM", **SLIDING)
    mask = np.array([[1, 1, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1], [0, 1, 1, 0, 1, 1, 0, 0, 1, 1, 1, 0]])
    ids = np.random.default_rng(0).integers(0, VOCAB, mask.shape)
    closed = ids[mask == 1].reshape(2, 7)

    def their_loss(output):  # the sum's gradient, and that of log-probabilities weighed by token
        log_probs = output.logits.log_softmax(-1).gather(2, torch.tensor(closed[:, 1:, None]))
        return output.loss - (log_probs[..., 0] * torch.tensor(closed[:, 1:] / VOCAB)).mean()

    def loss_fn(output, batch):
        weighed = output.token_log_probs * batch["input_ids"] / VOCAB
        return output.loss_sum - weighed.sum(), output.loss_count

    model = js.from_pretrained(folder, mesh=mesh_of(mesh), **options)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": np.where(mask, ids, -100)}
    loss, grads = js.value_and_grad(model, batch, microbatches=microbatches, loss_fn=loss_fn)
    expected = oracle.loss_and_grads(theirs, {"input_ids": closed, "labels": closed}, their_loss)
    assert_close((float(loss), js.state_dict(grads)), expected)
