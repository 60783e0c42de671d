"""Each family's steps, lowered for a mesh of TPUs with `jax.export`."""

import re
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.core.platforms import AbsentTpu
from jaxshard.generation import loop
from jaxshard.generation.engine import programs
from jaxshard.generation.engine.cache import allocate
from jaxshard.generation.engine.requests import make_requests
from jaxshard.generation.engine.runner import pack_rows
from jaxshard.generation.engine.scheduler import Scheduler
from jaxshard.generation.engine.weights import Serving
from jaxshard.io.load import abstract_model
from jaxshard.layers.experts import MixtureOfExperts
from tests.support import (
    CONTEXT,
    EXPERTS,
    PIPELINED,
    SHARDED,
    UNEVEN,
    config_for,
    text_batch,
    tpu,
    wide_but,
)
from tests.support.answers import QUESTIONS, Question
from tests.support.seeing import SEEING, seeing_batch
from tests.support.video import tiny_config

pytestmark = [pytest.mark.each_jax, pytest.mark.filterwarnings("ignore:.*it takes no bias")]

MOE, T5 = "Qwen3MoeForCausalLM", "T5ForConditionalGeneration"
FAMILIES = {name: Question({}, seeing_batch(name)) for name in SEEING} | QUESTIONS
FAMILIES["Gemma3ForCausalLM"] = Question({}, text_batch())
GENERATING = [name for name in FAMILIES if not name.startswith(("Sam", "Siglip"))]


def on_tpus(architecture, mesh=SHARDED, **options):
    config = config_for(architecture, **FAMILIES[architecture].config)
    return abstract_model(config, mesh=tpu.mesh(mesh), **{"dtype": "mixed"} | options)


def for_experts(model, *kernels):
    has_experts = any(isinstance(part, MixtureOfExperts) for _, part in nnx.iter_modules(model))
    return set(kernels) if has_experts else set()


def kernels_of(step, model):
    unsplit = AssertionError("Every device would run a kernel on the whole arrays.")
    with mock.patch("jaxshard.kernels.tpu._replicated", side_effect=unsplit):
        text = tpu.exported(lambda model: step(nnx.clone(model)), model)
    assert set(re.findall(r"custom_call @([\w.$]+)", text)) <= {"tpu_custom_call"}
    assert "latency_metadata" not in text  # which is priced for a GPU
    return tpu.kernels(text)


def train_step(model, batch, wrt=nnx.Param, **options):
    optimizer = nnx.Optimizer(model, optax.adamw(1e-4), wrt=wrt)
    loss, grads = js.value_and_grad(model, batch, **options)
    optimizer.update(model, grads)
    return loss, nnx.state(model)


@pytest.mark.parametrize("architecture", wide_but([MOE], FAMILIES))
def test_a_train_step(architecture):
    model = on_tpus(architecture)
    found = kernels_of(lambda model: train_step(model, FAMILIES[architecture].batch), model)
    assert found == tpu.SPLASH | for_experts(model, "gmm", "tgmm")


@pytest.mark.wide
@pytest.mark.parametrize(
    ("mesh", "options", "step"),
    [
        (PIPELINED, {"remat": True}, {"microbatches": 2}),
        (PIPELINED, {}, {"microbatches": 2, "schedule": "gpipe"}),
        (CONTEXT, {"remat": "selective"}, {}),
        (EXPERTS, {"sequence_parallel": True, "dtype": "float32"}, {}),
        (UNEVEN, {"scan_layers": True}, {}),
        (SHARDED, {}, {"microbatches": 2}),
    ],
)
def test_a_train_step_on_other_meshes(mesh, options, step):
    model = on_tpus("GptOssForCausalLM", mesh, **options)
    found = kernels_of(lambda model: train_step(model, text_batch(), **step), model)
    assert found == tpu.SPLASH | {"gmm", "tgmm"}


@pytest.mark.wide
def test_a_train_step_on_video():
    model = abstract_model(
        tiny_config(), mesh=tpu.mesh(SHARDED), cls="Sam2VideoModel", dtype="mixed"
    )
    clips = {"pixel_values": np.ones((4, 2, 3, 64, 64), "f"), "labels": np.ones((4, 2, 1, 16, 16))}
    assert kernels_of(lambda model: train_step(model, clips), model) == tpu.SPLASH


@pytest.mark.wide
def test_a_model_with_no_mesh_on_rows_that_are_split(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [AbsentTpu("TPU v5 lite")])
    model = abstract_model(config_for(MOE, num_hidden_layers=1), dtype="mixed")
    rows = jax.NamedSharding(tpu.mesh("data=2"), jax.P("data"))

    def step(model, ids):
        return train_step(nnx.clone(model), {"input_ids": ids, "labels": ids})

    text = tpu.exported(step, model, jax.ShapeDtypeStruct((4, 9), "int32", sharding=rows))
    assert tpu.kernels(text) == tpu.SPLASH | {"gmm", "tgmm"}


@pytest.mark.wide
def test_adapters_on_quantised_weights():
    def step(model):
        js.add_lora(model, rank=4, alpha=8, rngs=nnx.Rngs(0))
        return train_step(model, text_batch(), nnx.LoRAParam)

    sizes = {"hidden_size": 128, "intermediate_size": 128}
    assert kernels_of(step, on_tpus("Qwen2ForCausalLM", quantize="nf4", **sizes)) == tpu.SPLASH


@pytest.mark.parametrize("architecture", wide_but([MOE], GENERATING))
def test_the_padded_loop(architecture, monkeypatch):
    def run(model, search, request, max_new_tokens, _):
        state = loop.prefill(model, search, request.prompts, request.source, 64, max_new_tokens)
        raise StopIteration(loop._decode(model, search, None, state, max_new_tokens).search_state)

    def step(model):
        with pytest.raises(StopIteration) as stopped:
            options = {"max_new_tokens": 4, "do_sample": True, "streamer": types.SimpleNamespace()}
            js.generate(model.text_part(), np.full((4, 5), 9), **options)
        return stopped.value.value

    monkeypatch.setattr(loop, "run", run)
    model = on_tpus(architecture)
    assert kernels_of(step, model) == tpu.SPLASH_FORWARD | for_experts(model, "gmm")


@pytest.mark.parametrize("architecture", wide_but([MOE], (n for n in GENERATING if n != T5)))
def test_the_engine(architecture):
    def step(model):
        arrays, rebuild, spec = Serving(model.text_part()).served()
        served, geometry = rebuild(arrays), spec.geometry(1024, 1)
        scheduler = Scheduler(geometry)
        for request in make_requests(served, [[n] * 5 for n in range(spec.shards)], {}):
            scheduler.add(request)
        chunks = [chunk for own in scheduler.plan_prompts(1) for chunk in own]
        prompts = pack_rows(chunks, geometry.page_size, geometry, spec.vocab_size)
        tokens = pack_rows([c._replace(start=4) for c in chunks], 1, geometry, spec.vocab_size)
        prompts, tokens = jax.tree.map(jnp.asarray, (prompts, tokens))
        cache, first = programs.read_prompts(served, spec, allocate(spec, geometry), prompts)
        return first, programs.decode(served, spec, cache, tokens, 4, False)

    model = on_tpus(architecture)
    assert kernels_of(step, model) == for_experts(model, "gmm")
