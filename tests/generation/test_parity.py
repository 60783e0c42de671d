"""Generated tokens beside transformers'."""

import functools
import itertools

import numpy as np
import pytest
import tokenizers
import transformers

import jaxshard as js
from jaxshard.core.trees import jit_arrays
from jaxshard.generation.logits_processors.chain import LogitsProcessors
from jaxshard.generation.logits_processors.stop_strings import StopStrings
from jaxshard.generation.options import Options
from tests.support import SHARDED, assert_close, mesh_of, oracle, wide

pytestmark = pytest.mark.oracle

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_ids = np.random.default_rng(0).integers(3, 101, (3, 7))
_mask = (np.arange(7) >= np.array([[0], [4], [2]])).astype(int)
RAGGED = {"input_ids": _ids * _mask, "attention_mask": _mask}
SLIDING = {
    "use_sliding_window": True,
    "sliding_window": 4,
    "max_window_layers": 1,
    "num_hidden_layers": 3,
}
ENDS = {"eos_token_id": list(range(50, 62)), "pad_token_id": 1}
_SPELT = ("".join(word) for size in (1, 2, 3) for word in itertools.product("abcdef", repeat=size))
WORDS = dict(zip(_SPELT, range(101), strict=False))


loaded = functools.cache(js.from_pretrained)


def theirs(model, batch, **options):
    return oracle.call(model.generate, batch, **options)


@pytest.mark.parametrize(
    ("mesh", "loading"),
    [
        (SHARDED, {}),
        wide(None, {}),
        wide("data=2,tensor=4", {"sequence_parallel": True}),
        wide("fsdp=2,pipeline=2,context=2", {"pipeline_chunks": 2}),
    ],
)
def test_a_window_that_the_output_outgrows(mesh, loading):
    reference, folder = oracle.checkpoint("Qwen2ForCausalLM", **SLIDING)
    model, options = (
        js.from_pretrained(folder, mesh=mesh_of(mesh), **loading),
        {"max_new_tokens": 14, "pad_token_id": 1},
    )
    assert (
        js.generate(model, **RAGGED, **options).tolist()
        == theirs(reference, RAGGED, **options).tolist()
    )


@pytest.mark.parametrize(
    "options",
    [
        wide(ENDS),
        ENDS | {"min_new_tokens": 6, "repetition_penalty": 1.5},
        ENDS | {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.6},
        ENDS
        | {"num_beams": 3, "early_stopping": True, "repetition_penalty": 1.3, "min_new_tokens": 2},
        wide(ENDS | {"num_beams": 2, "early_stopping": "never", "length_penalty": 2.0}),
    ],
)
def test_options(options):
    reference, folder = oracle.checkpoint("GPT2LMHeadModel")
    batch = RAGGED if "repetition_penalty" not in options else {"input_ids": _ids}
    options = options | {"max_new_tokens": 12, "return_dict_in_generate": True}
    found = js.generate(loaded(folder), **batch, **options)
    expected = theirs(reference, batch, **options, output_scores=True)
    assert found.sequences.tolist() == expected.sequences.tolist()
    if "num_beams" in options:
        assert_close(found.sequences_scores, oracle.numpy(expected.sequences_scores))
    else:
        assert (found.sequences[:, -1] == 1).any()  # a row ended early


@pytest.mark.parametrize("beams", [1, wide(3)])
def test_bans_a_processor_and_stop_strings(beams):
    import torch

    reference, folder = oracle.checkpoint("GPT2LMHeadModel")
    spelling = tokenizers.Tokenizer(tokenizers.models.BPE(WORDS, []))
    spelling.decoder = tokenizers.decoders.Fuse()
    options = {"max_new_tokens": 12, "num_beams": beams, "pad_token_id": 1}
    options["tokenizer"] = transformers.PreTrainedTokenizerFast(tokenizer_object=spelling)
    bias, expected = np.random.default_rng(0).normal(size=(1, 101)).astype("f"), None

    def pushed(bias):
        return [lambda ids, scores: scores + bias * (ids[:, -1:] % 2)]

    # Each option goes against what came out without it.
    for against in (
        lambda new: {},
        lambda new: {"no_repeat_ngram_size": 2},
        lambda new: {"suppress_tokens": [new[0][3], 500]},
        lambda new: {"begin_suppress_tokens": [new[1][0]]},
        lambda new: {"bad_words_ids": [[int(_ids[2, -1]), *new[2][:2]], new[1][2:3], [2]]},
        lambda new: {"stop_strings": ["ff", "".join(list(WORDS)[t] for t in new[0][2:5])[1:-1]]},
    ):
        before, options = expected, options | against(expected and [row[7:] for row in expected])
        processor = pushed(torch.tensor(bias))
        expected = theirs(reference, RAGGED, **options, logits_processor=processor).tolist()
        assert expected != before
    model = loaded(folder, mesh=mesh_of("data=2")) if beams > 1 else loaded(folder)
    assert (
        js.generate(model, **RAGGED, **options, logits_processor=pushed(bias)).tolist() == expected
    )


@pytest.mark.parametrize("name", [GPT2, wide("google/flan-t5-small")])
def test_stop_strings_end_where_transformers_ends_them(name):
    import torch

    tokenizer, strings = transformers.AutoTokenizer.from_pretrained(name), ["op h", "ß", "🙂"]
    ids = tokenizer("They stop here, at the Straße 🙂 and stop. Shop hours")["input_ids"]
    rows = np.lib.stride_tricks.sliding_window_view(np.array(ids, np.int32), 4).copy()
    expected = transformers.StopStringCriteria(tokenizer, strings)(torch.tensor(rows), None)
    stops = StopStrings.of(strings, tokenizer, len(tokenizer))
    assert jit_arrays(StopStrings.__call__)(stops, rows).tolist() == expected.tolist()
    assert 1 < expected.sum() < len(rows) / 2


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7, "top_k": 0},
        {"top_k": 5},
        {"top_k": 0, "top_p": 0.6},
        {"top_k": 0, "top_p": 0.0},
        {"top_k": 500, "min_p": 0.1},
        {"temperature": 1.4, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3},
    ],
)
def test_sampling_filters(options):
    import torch

    logits = 3 * np.random.default_rng(0).normal(size=(3, 101)).astype("f")
    steps = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    expected = torch.tensor(logits)
    for name, step in steps.items():
        if name in options and (name, options[name]) != ("top_k", 0):
            expected = step(options[name])(torch.tensor(_ids), expected)
    seen = (_ids[..., None] == np.arange(101)).any(1)
    processors = LogitsProcessors.of(Options(do_sample=True, **options), 101)
    found = jit_arrays(LogitsProcessors.__call__)(processors, logits, seen, 0)
    np.testing.assert_allclose(found, expected.numpy(), rtol=1e-6)


@pytest.mark.wide
@pytest.mark.parametrize(("name", "mesh", "beams"), [(GPT2, None, 3), (SMOL, "tensor=2", 1)])
def test_real_weights(name, mesh, beams):
    import torch

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(["The capital of France is", "Once upon"], padding=True, return_tensors="np")
    options = {"max_new_tokens": 8, "num_beams": beams}
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = js.from_pretrained(name, mesh=mesh_of(mesh), param_dtype="float32")
    expected = theirs(reference, batch, **options).tolist()
    assert js.generate(model, **batch, **options).tolist() == expected
