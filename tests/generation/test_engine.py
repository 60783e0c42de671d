"""`generate_batch` and `Engine`, beside whole forward passes and transformers."""

import contextlib
import functools
import threading
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx

import jaxshard as js
from benchmarks.decoding import compiled_decoding, greedy_token
from jaxshard.generation.engine.runner import Runner, sizes_needed
from jaxshard.generation.engine.scheduler import Scheduler
from jaxshard.generation.engine.weights import Serving
from tests.support import (
    CONTEXT,
    EXPERTS,
    PIPELINED,
    SHARDED,
    UNEVEN,
    VOCAB,
    compilations,
    config_for,
    h100,
    oracle,
    shard_shapes,
    tiny,
    wide,
)

QWEN = "Qwen2ForCausalLM"
SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
_random = np.random.default_rng(0)
PROMPTS = [_random.integers(3, VOCAB, n).tolist() for n in (1, 16, 33, 5, 40, 17)]
PROMPTS.append(PROMPTS[4][:35])
NEW = [20, 3, 17, 1, 24, 9, 12]
SAMPLING = {"do_sample": True, "top_k": 0, "top_p": 0.95}


@functools.cache
def shared():
    return tiny(QWEN, config=SLIDING)


def run(prompts=PROMPTS, model=None, **options):
    defaults = {"max_new_tokens": NEW[: len(prompts)], "eos_token_id": None}
    return js.generate_batch(model or shared(), prompts, **defaults | options)


def tokens_of(completions):
    return [completion.tokens for completion in completions]


def assert_follows(model, completions, greedy=True, tolerance=1e-4):
    """Each completion is what a forward pass over its whole sequence predicts."""
    ids = np.zeros((8, 64), int)
    for row, each in enumerate(completions):
        ids[row, : len(each.prompt + each.tokens)] = each.prompt + each.tokens
    log_probs = np.asarray(jax.nn.log_softmax(model(ids).logits.astype("float32")))
    for row, each in zip(log_probs, completions, strict=False):
        row = row[len(each.prompt) - 1 :][: len(each.tokens)]
        expected = row[np.arange(len(row)), each.tokens]
        np.testing.assert_allclose(each.log_probs, expected, atol=tolerance)
        assert not greedy or each.tokens == row.argmax(1).tolist()


@contextlib.contextmanager
def tokens_read():
    counts, read = [], Runner.read_prompts

    def counting(runner, plan):
        counts.extend(chunk.stop - chunk.start for chunks in plan for chunk in chunks)
        return read(runner, plan)

    with mock.patch.object(Runner, "read_prompts", counting):
        yield counts


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        (QWEN, SLIDING),
        wide("GPT2LMHeadModel", {"n_positions": 64, "scale_attn_by_inverse_layer_idx": True}),
        wide("OPTForCausalLM", {"max_position_embeddings": 64}),
        wide("Qwen3MoeForCausalLM", {}),
    ],
)
def test_greedy_tokens_are_pytorchs_for_each_prompt_alone(architecture, config):
    reference, folder = oracle.checkpoint(architecture, **config)
    options = {"eos_token_id": [50, 51, 52, 53], "pad_token_id": 1}
    found = run(model=js.from_pretrained(folder), **options)
    for prompt, new, completion in zip(PROMPTS, NEW, found, strict=True):
        batch = {"input_ids": np.array([prompt])}
        expected = oracle.call(reference.generate, batch, max_new_tokens=new, **options)
        assert completion.prompt + completion.tokens == expected[0].tolist()
        stopped = completion.tokens[-1] in options["eos_token_id"]
        assert completion.finish_reason == ("stop" if stopped else "length")


@pytest.mark.each_jax
def test_a_seeded_request_draws_the_same_alone_in_a_crowd_and_after_preemption():
    seeds, temperatures = list(range(7)), [1, 0.5, 0, 2, 1, 1, 1.5]
    together = run(seed=seeds, temperature=temperatures, **SAMPLING)
    assert_follows(shared(), together, greedy=False)
    assert_follows(shared(), together[2:3])
    for n in (0, 4):
        assert run([PROMPTS[n]], max_new_tokens=NEW[n], seed=n, **SAMPLING)[0].tokens == (
            together[n].tokens
        )
    with mock.patch.object(Scheduler, "remove", autospec=True, side_effect=Scheduler.remove) as spy:
        crowded = run(
            PROMPTS[:1] * 3, max_new_tokens=60, seed=[0, 1, 0], cache_tokens=96, **SAMPLING
        )
    assert spy.call_count > 3
    assert crowded[0].tokens == crowded[2].tokens != crowded[1].tokens
    assert crowded[2].tokens[:20] == together[0].tokens


def test_the_engine_and_the_padded_loop_sample_ban_and_penalize_alike():
    options = {"max_new_tokens": 12, "eos_token_id": list(range(40, 60)), "min_new_tokens": 5}
    options |= {"repetition_penalty": 1.4, "no_repeat_ngram_size": 1, "min_p": 0.02, "seed": 4}
    options |= {"do_sample": True, "temperature": 0.8, "top_k": 70, "top_p": 0.9}
    prompts, same = [PROMPTS[3]] * 3, lambda _, scores: scores
    padded = js.generate(shared(), prompts, **options, logits_processor=same, rollout_length=20)
    for row, completion in enumerate(run(prompts, **options)):
        mask = padded.completion_mask[row]
        assert completion.tokens == padded.input_ids[row, mask].tolist()
        assert (completion.finish_reason == "stop") == padded.ended[row]
        expected = padded.sampling_log_probs[row, mask]
        np.testing.assert_allclose(completion.sampling_log_probs, expected, atol=1e-4)


@pytest.mark.wide
def test_any_traffic_takes_about_ten_programs_and_a_replay_none():
    model, random = tiny(QWEN, config={"num_hidden_layers": 1}), np.random.default_rng(1)
    calls = [
        {
            "prompts": [[5 + n] * size for n, size in enumerate(random.integers(1, 200, rows))],
            "max_new_tokens": random.integers(1, 40, rows).tolist(),
            **[{}, SAMPLING, {"do_sample": True, "min_p": 0.1}, {"eos_token_id": 7}][rows % 4],
        }
        for rows in (1, 2, 3, 12, 30, 61)
    ]
    with compilations() as compiled:
        for call in calls:
            run(model=model, **call)
        first = len(compiled)
        for call in calls:
            run(model=model, **call)
    assert len(compiled) == first <= 10


@pytest.mark.each_jax
def test_decoding_compiles_once_and_on_other_threads_while_prompts_are_read():
    model, threads = tiny(QWEN, config={"num_hidden_layers": 1, "rms_norm_eps": 3e-6}), []

    def listen(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration") and "engine_step" in fun_name:
            threads.append(threading.current_thread())

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        run(PROMPTS[:1], model, max_new_tokens=1)
        assert threads == [threading.current_thread()]
        completions = run(PROMPTS[:1], model, max_new_tokens=5)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(threads) == 2 and threads[1] != threads[0] and not threads[1].is_alive()
    assert len(completions[0].tokens) == 5


@pytest.mark.parametrize(
    ("calls", "sizes"),
    [([0, 0], []), ([4] * 9, [16]), ([4, 0, 0], [1]), ([3, 2, 2] + [1] * 20, [32, 8, 1])],
)
def test_only_sizes_that_the_limits_call_for_compile_ahead(calls, sizes):
    assert sizes_needed(calls, (1, 8, 16, 32)) == sizes


def test_requests_come_stream_and_go():
    engine = js.Engine(shared(), eos_token_id=None, max_new_tokens=9)
    expected = tokens_of(run(max_new_tokens=9))
    first, doomed = engine.add(PROMPTS[0]), engine.add(PROMPTS[1])
    streamed = {update.request: update.tokens for update in engine.step()}
    cancelled = engine.cancel(doomed)
    assert (cancelled.finish_reason, cancelled.tokens) == ("cancelled", expected[1][:1])
    assert engine.cancel(doomed) is None
    ends = {}
    for request, tokens, completion in engine.stream():
        streamed[request] = streamed.get(request, []) + tokens
        ends[request] = completion
        if request == first and len(streamed[first]) == 3:
            late = engine.add(PROMPTS[2], eos_token_id=expected[2][1])  # which must take its turn
            engine.release()
    assert streamed[first] == ends[first].tokens == expected[0]
    assert (streamed[late], ends[late].finish_reason) == (expected[2][:2], "stop")
    assert not len(engine) and engine.step() == []
    with pytest.raises(ValueError, match="no request 9"):
        engine.cancel(9)


def test_samples_and_later_turns_reuse_what_was_read():
    engine = js.Engine(shared(), eos_token_id=None, max_new_tokens=10)
    with tokens_read() as counts:
        first, *_ = engine.generate([PROMPTS[4]] * 4)
        assert sum(counts) == 32 + 4 * 8
        later = engine.generate([first.prompt + first.tokens + [7, 8]])
        assert sum(counts) == 64 + 4
    assert_follows(shared(), later)


def test_nothing_cached_outlives_the_weights_or_the_adapters():
    model = tiny(QWEN, config=SLIDING)
    engine = js.Engine(model, eos_token_id=None, max_new_tokens=6)
    before = engine.generate(PROMPTS[4:5])
    request = engine.add(PROMPTS[4])
    engine.step()

    @js.jit
    def train(model):
        nnx.update(model, jax.tree.map(lambda x: x * 0.7, nnx.state(model, nnx.Param)))

    train(model)
    (after,) = (update.completion for update in engine.stream() if update.completion)
    assert request == 1 and after.log_probs[0] == before[0].log_probs[0]
    rest = js.Completion(after.prompt + after.tokens[:1], after.tokens[1:], after.log_probs[1:], "")
    assert_follows(model, [rest, *engine.generate(PROMPTS[4:5])])


@pytest.mark.wide
def test_an_adapter_that_is_added_to_a_quantized_model_is_used_at_once():
    model = tiny(QWEN, quantize="nf4")
    engine = js.Engine(model, eos_token_id=None, max_new_tokens=6)
    before = engine.generate(PROMPTS)
    js.add_lora(model, rank=2, alpha=2, rngs=nnx.Rngs(0))
    nnx.update(model, jax.tree.map(lambda x: x + 0.1, nnx.state(model, nnx.LoRAParam)))
    after = engine.generate(PROMPTS)
    assert tokens_of(after) != tokens_of(before)
    assert_follows(model, after)


def test_what_can_never_fit_is_refused_and_the_others_go_on():
    found = run([[4], [4] * 90, [5]], max_new_tokens=8, cache_tokens=96)
    assert "never fit the cache: it holds 96" in found[1].error
    assert [each.finish_reason for each in found] == ["length", "error", "length"]
    with pytest.raises(ValueError, match="never fit"):
        run([[4] * 90], max_new_tokens=8, cache_tokens=96)
    with pytest.raises(ValueError, match="24 positions"):
        js.Engine(tiny()).add([4] * 20, max_new_tokens=6)
    with pytest.raises(ValueError, match="cache_tokens=.* GB"):
        js.Engine(shared(), cache_tokens=10**12)


def test_an_interrupt_loses_nothing():
    expected, decode, calls = tokens_of(run()), Runner.decode, []

    def interrupted(*arguments):
        calls.append(decode(*arguments))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return calls[-1]

    engine = js.Engine(shared(), eos_token_id=None)
    other = engine.add(PROMPTS[0], max_new_tokens=NEW[0])
    with (
        mock.patch.object(Runner, "decode", interrupted),
        pytest.raises(KeyboardInterrupt) as caught,
    ):
        engine.generate(PROMPTS, max_new_tokens=NEW)
    for completion, whole in zip(caught.value.completions, expected, strict=True):
        assert completion.tokens == whole[:17]
        assert completion.finish_reason == ("length" if len(whole) <= 17 else "cancelled")
    *_, last = engine.stream()
    assert (last.request, last.completion.tokens) == (other, expected[0])


def test_one_requests_nan_reaches_no_other():
    model = tiny(QWEN, config=SLIDING)
    table = model.get_input_embeddings().embedding
    table[...] = table[...].at[0].set(np.nan)
    engine = js.Engine(model, eos_token_id=None, max_new_tokens=5, cache_tokens=96)
    with pytest.raises(FloatingPointError, match="NaN at new token 1"):
        engine.generate([[0] * 90])  # which leaves NaN in every page
    assert tokens_of(engine.generate(PROMPTS[2:4])) == tokens_of(
        run(PROMPTS[2:4], max_new_tokens=5)
    )


@pytest.mark.parametrize(
    ("architecture", "mesh", "pages"),
    [
        (QWEN, SHARDED, (8, 2, 1, 16, 8)),
        wide("Qwen3MoeForCausalLM", EXPERTS, (16, 2, 1, 16, 8)),
        ("Qwen3_5ForCausalLM", None, (32, 2, 2, 16, 16)),
        wide("Qwen3_5MoeForCausalLM", SHARDED, (8, 2, 1, 16, 16)),
        wide("Qwen2MoeForCausalLM", CONTEXT, (8, 2, 2, 16, 8)),
        wide(QWEN, PIPELINED, (8, 2, 1, 16, 8)),
        wide(QWEN, UNEVEN, (32, 2, 1, 16, 8)),
    ],
)
def test_meshes_experts_and_recurrent_states(architecture, mesh, pages):
    engine = js.Engine(tiny(architecture, mesh), cache_tokens=512, eos_token_id=None)
    assert_follows(tiny(architecture), engine.generate(PROMPTS, max_new_tokens=NEW))
    with compilations() as compiled:  # the cache keeps its sharding from call to call
        engine.release()
        engine.generate(PROMPTS, max_new_tokens=NEW)
    assert not compiled
    assert shard_shapes(engine._session.runner._cache[-1]) == {pages}


@pytest.mark.each_jax
@pytest.mark.wide
def test_mixed_precision():
    model = tiny(QWEN, dtype="bfloat16")
    assert_follows(model, run(model=model), greedy=False, tolerance=0.1)


@pytest.mark.h100
@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [
        (QWEN, {"fsdp": 2, "tensor": 2}),
        wide(QWEN, {"data": 2, "fsdp": 4}),
        wide("Qwen3MoeForCausalLM", {"fsdp": 2, "expert": 2}),
    ],
    ids=str,
)
def test_a_token_moves_no_weight_and_reads_only_the_filled_pages_on_h100s(architecture, sizes):
    widths = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16}
    widths |= {"num_key_value_heads": 4, "num_hidden_layers": 1, "vocab_size": 1024}
    widths |= {"num_experts": 8, "moe_intermediate_size": 1024} if "Moe" in architecture else {}
    compiled = compiled_decoding(config_for(architecture, **widths), 16, 64, 2**16, **sizes)
    smallest_weight = 2048 * 512 // 8  # the keys', on a device
    assert max(c.size for c in h100.collectives(compiled.program)) < smallest_weight
    moved, _ = greedy_token(compiled)
    assert moved < compiled.weight_bytes + compiled.cache_bytes  # the pool is 30 times that
    assert "paged_attention" in compiled.program.as_text()


def test_serving_copies_no_weight():
    model = tiny("Qwen3MoeForCausalLM", EXPERTS)
    assert set(map(id, Serving(model).served().arrays)) == set(map(id, jax.tree.leaves(model)))


def test_a_logits_processor_sees_each_requests_own_history():
    def counting(ids, scores):
        return jax.nn.one_hot(ids[:, -1] + (ids < VOCAB).sum(1), VOCAB)

    found = run([[5], [7, 7, 7]], max_new_tokens=3, logits_processor=counting)
    assert tokens_of(found) == [[6, 8, 11], [10, 14, 19]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": ["A mesh"]}, "Prompt 0 holds text"),
        ({"prompts": [[1], []]}, "Prompt 1 has shape"),
        ({"prompts": [1, 2]}, "a list of at least one id"),
        ({"prompts": [[1], [VOCAB]]}, "Prompt 1 holds 101"),
        ({"prompts": {"input_ids": [[1]]}}, "a list of lists of ids"),
        ({"max_new_tokens": [1, 2]}, "max_new_tokens has shape .2,., but there are 7"),
        ({"max_new_tokens": [0] * 7}, "from 1"),
        ({"temperature": [0.7] * 7}, "do_sample=True"),
        ({"num_beams": 2}, "no beam search"),
        ({"num_return_sequences": 2, "do_sample": True}, "list a prompt several times"),
        ({"attention_mask": [[1]]}, "no attention_mask"),
        ({"cache_tokens": 0}, "cache_tokens"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        run(**arguments)


def test_a_logits_processor_is_as_it_was_when_it_was_added():
    engine = js.Engine(shared(), max_new_tokens=1)
    for token in (7, 9):
        engine.add([5], logits_processor=lambda _, scores: scores.at[:, token].add(1e4))  # noqa: B023
    assert [update.tokens for update in engine.stream()] == [[7], [9]]


def test_a_failure_keeps_the_completions_and_frees_the_cache():
    held, decode = [], Runner.decode

    def failing(runner, *arguments):
        decode(runner, *arguments)
        held.extend(runner._cache)
        raise MemoryError

    with mock.patch.object(Runner, "decode", failing), pytest.raises(MemoryError) as caught:
        run()
    assert caught.value.completions[3].finish_reason == "length"
    assert held and all(array.is_deleted() for array in held)


def test_a_state_that_padding_might_change_is_left_to_generate():
    class Shift(nnx.Module):
        def init_cache(self, batch_size, capacity):
            return jax.numpy.zeros((batch_size, 1, 32))

        def __call__(self, hidden, attention_mask=None, *, cache=None, **_):
            hidden *= 1 if attention_mask is None else attention_mask[..., None]
            before = self.init_cache(len(hidden), 0) if cache is None else cache.state
            shifted = jax.numpy.hstack([before, hidden[:, :-1]])
            return js.layers.LayerOutput(shifted, cache=cache and cache.with_state(hidden[:, -1:]))

    model = tiny(QWEN, config={"num_hidden_layers": 1})
    model.model.stack[0].attention = Shift()
    ids = js.generate(model, [[3, 4, 5]], max_new_tokens=4, eos_token_id=None)
    assert (ids[:, 3:] == model(ids).logits[:, 2:-1].argmax(2)).all()
    with pytest.raises(ValueError, match="skips_padding"):
        js.Engine(model)


def test_what_it_cannot_serve_is_named():
    with pytest.raises(ValueError, match="T5ForConditionalGeneration: it has an encoder"):
        js.Engine(tiny("T5ForConditionalGeneration"))
    with pytest.raises(ValueError, match="causal self-attention"):
        js.Engine(tiny(QWEN, config={"is_causal": False}))
    with pytest.raises(ValueError, match="max_new_tokns"):
        js.Engine(shared(), max_new_tokns=3)
    assert run([]) == []
