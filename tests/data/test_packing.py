import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxshard as js
from tests.support import CONTEXT, assert_close, loss_and_grads, tiny

DOCUMENTS = [np.random.default_rng(n).integers(0, 101, n) for n in (9, 2, 13, 5, 1, 7, 6)]


@given(st.lists(st.integers(0, 30), min_size=1).filter(any), st.integers(2, 12), st.integers(1, 4))
def test_packing_loses_no_token(lengths, length, multiple):
    tokens = np.arange(1, sum(lengths) + 1)
    packed = js.pack(np.split(tokens, np.cumsum(lengths)[:-1]), length, rows_multiple=multiple)
    ids, segments, labels = packed.values()
    assert ids.shape[1] == length and len(ids) % multiple == 0
    assert sorted(ids[segments > 0]) == list(tokens)
    document = np.searchsorted(np.cumsum(lengths), ids)
    continues = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    assert ((np.diff(ids) == 1) & (np.diff(document) == 0))[continues].all()
    assert (labels[:, 1:] == np.where(continues, ids[:, 1:], -100)).all()
    assert np.sum(((segments > 0).sum(1) > 0) & ((segments > 0).sum(1) <= length // 2)) <= 1


def test_labels_of_ones_own_and_bad_documents():
    packed = js.pack([[1, 2, 3]], 4, labels=[[-100, -100, 3]])
    assert packed["labels"].tolist() == [[-100, -100, 3, -100]]
    with pytest.raises(ValueError, match="Document 0 holds text"):
        js.pack(["a text"], 4)
    with pytest.raises(ValueError, match="with bool labels"):  # a mask, given in their place
        js.pack([[1, 2, 3]], 4, labels=[[False, True, True]])


LONG = {"documents": [[1, 2, 3, 4, 5, 6], [7, 8, 9, 10]], "length": 4}
ANSWERS = [[-100, -100, -100, 4, 5, 6], [-100, -100, 9, 10]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("too_long", "ids", "labels"),
    [
        ("split", [1, 2, 3, 4, 7, 8, 9, 10, 5, 6], [4, 9, 10, 6]),
        ("truncate", [1, 2, 3, 4, 7, 8, 9, 10], [4, 9, 10]),
        ("drop", [7, 8, 9, 10], [9, 10]),
    ],
)
def test_a_choice_for_long_documents_is_followed_in_silence(too_long, ids, labels):
    packed = js.pack(**LONG, labels=ANSWERS, too_long=too_long)
    assert packed["input_ids"][packed["segment_ids"] > 0].tolist() == ids
    assert packed["labels"][packed["labels"] != -100].tolist() == labels


@pytest.mark.filterwarnings("error")
def test_by_default_only_plain_text_is_split():
    plain = js.pack(**LONG)
    np.testing.assert_equal(js.pack(**LONG, labels=LONG["documents"]), plain)
    mixed = js.pack(**LONG, labels=[LONG["documents"][0], ANSWERS[1]])
    np.testing.assert_equal(mixed["input_ids"], plain["input_ids"])
    with pytest.raises(ValueError, match="1 of 2 .* from their prompts; document 0 has 6 tokens"):
        js.pack(**LONG, labels=ANSWERS)


def test_long_documents_are_not_lost_unasked():
    with pytest.raises(ValueError, match="1 of 2 .* no label; document 0 has 6 tokens"):
        js.pack(LONG["documents"], 3, labels=ANSWERS, too_long="truncate")
    for length, too_long, message in [
        (4, "raise", "document 0 has 6 tokens"),
        (3, "drop", "leaves nothing to train on"),
        (9, "cut", "too_long='cut' must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            js.pack(LONG["documents"], length, too_long=too_long)


@functools.cache
def apart(architecture):
    ids = np.stack([np.pad(document, (0, 13 - len(document))) for document in DOCUMENTS])
    mask = np.arange(13) < np.array([[len(document)] for document in DOCUMENTS])
    batch = {"input_ids": ids, "attention_mask": mask, "labels": np.where(mask, ids, -100)}
    return loss_and_grads(tiny(architecture), batch)


@pytest.mark.parametrize(
    ("architecture", "mesh", "attention"),
    [
        ("GPT2LMHeadModel", None, "reference"),
        ("Qwen2ForCausalLM", CONTEXT, "blockwise"),
        pytest.param("GPT2LMHeadModel", "tensor=2", "triton", marks=pytest.mark.wide),
        pytest.param(
            "Qwen2ForCausalLM", "context=2,pipeline=2", "blockwise", marks=pytest.mark.wide
        ),
    ],
)
def test_a_packed_batch_equals_its_documents_apart(architecture, mesh, attention):
    model = tiny(architecture, mesh)
    model.set_attributes(implementation=attention, interpret=True)
    rows = 2 * model.layout.size("batch")
    packed = js.pack(DOCUMENTS, 27, rows_multiple=rows)  # longer than GPT-2's position table
    packed["labels"] = packed["input_ids"]  # the model itself must cut at boundaries and padding
    assert_close(loss_and_grads(model, packed, microbatches=2), apart(architecture))


def test_positions_that_restart_mean_the_same():
    ids = np.concatenate(DOCUMENTS)[None]
    positions = np.concatenate([np.arange(len(document)) for document in DOCUMENTS])[None]
    found = loss_and_grads(
        tiny("Qwen2ForCausalLM"), {"input_ids": ids, "position_ids": positions, "labels": ids}
    )
    assert_close(found, apart("Qwen2ForCausalLM"))
