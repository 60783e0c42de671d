import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import transformers
from flax import nnx
from skimage import data

import jaxshard as js
from tests.support import (
    PIPELINED,
    SHARDED,
    assert_close,
    config_for,
    loss_and_grads,
    mesh_of,
    oracle,
    shard_shapes,
    wide,
)
from tests.support.vision import pixels

PAIRS = {
    "input_ids": np.random.default_rng(0).integers(0, 50, (8, 6)),
    "pixel_values": pixels(8, 14),
}
SHORT, PAD = PAIRS["input_ids"][:, :4], {"id": 7, "content": "<pad>"}
BASE = "google/siglip-base-patch16-224"


@pytest.mark.wide
@pytest.mark.oracle
@pytest.mark.parametrize(
    ("mesh", "microbatches"),
    [("data=2,tensor=2", 1), ("fsdp=2", 4), ("data=2,pipeline=2", 2)],
)
def test_the_loss_covers_the_global_batch(mesh, microbatches):
    theirs, folder = oracle.checkpoint("SiglipModel")
    expected = oracle.loss_and_grads(theirs, PAIRS | {"return_loss": True})
    model = js.from_pretrained(folder, mesh=mesh_of(mesh))
    oracle.assert_same_gradients(loss_and_grads(model, PAIRS, microbatches=microbatches), expected)


@pytest.mark.oracle
@pytest.mark.wide
def test_the_classifier_on_a_pipeline():
    theirs, folder = oracle.checkpoint("SiglipForImageClassification", num_labels=3)
    batch = {"pixel_values": PAIRS["pixel_values"], "labels": np.arange(8) % 3}
    model = js.from_pretrained(folder, mesh=mesh_of(PIPELINED))
    assert shard_shapes(model.get_stack()[0].mlp.up.kernel[...]) == {(12, 10)}
    found = loss_and_grads(model, batch, microbatches=2)
    oracle.assert_same_gradients(found, oracle.loss_and_grads(theirs, batch))


@pytest.mark.oracle
def test_the_towers_alone_and_their_exports(tmp_path):
    theirs, folder = oracle.checkpoint("SiglipModel")
    wanted = {"output_hidden_states": True, "output_attentions": True}
    text = {"input_ids": PAIRS["input_ids"], "attention_mask": np.tile([0, 1, 1, 1, 1, 0], (8, 1))}
    image = {"pixel_values": pixels(2, 9, 22), "interpolate_pos_encoding": True}
    towers = {
        "SiglipTextModel": (theirs.text_model, text),
        "SiglipVisionModel": (theirs.vision_model, image),
    }
    for name, (tower, batch) in towers.items():
        model, expected = (
            js.from_pretrained(folder, cls=getattr(js, name)),
            oracle.call(tower, batch, **wanted),
        )
        assert_close({**model(**batch, **wanted)}, jax.tree.map(oracle.numpy, dict(expected)))
        js.save_pretrained(model, tmp_path / name)
        reopened = oracle.call(oracle.reopen(tmp_path / name, name), batch)
        assert_close(*(oracle.numpy(output.pooler_output) for output in (reopened, expected)), 1e-5)
        assert_close(js.state_dict(js.from_pretrained(tmp_path / name)), js.state_dict(model), 0)


@pytest.mark.oracle
def test_so400m_shapes_and_another_image_size():
    vision = {"hidden_size": 144, "num_attention_heads": 2, "image_size": 384, "patch_size": 14}
    theirs, folder = oracle.checkpoint(
        "SiglipVisionModel", vision=vision | {"num_hidden_layers": 1}
    )
    for size, overrides in ((384, {}), (70, {"image_size": 70})):
        batch = {"pixel_values": pixels(1, size) / 10}
        found = js.from_pretrained(folder, **overrides)(**batch)
        expected = oracle.call(theirs, batch, interpolate_pos_encoding=bool(overrides))
        assert found.last_hidden_state.shape == (1, (size // 14) ** 2, 144)
        assert_close(found.pooler_output, oracle.numpy(expected.pooler_output))


@pytest.mark.wide
@pytest.mark.oracle
def test_real_weights_name_the_photographs(optimised):
    captions = ["a photo of a cat", "a photo of an astronaut", "a photo of a cup of coffee"]
    photographs = [data.chelsea(), data.astronaut(), data.coffee()]
    processor = transformers.AutoProcessor.from_pretrained(BASE)
    batch = processor(text=captions, images=photographs, padding="max_length", return_tensors="np")
    short = processor(text=captions, images=photographs, padding=True, return_tensors="np")
    assert short["input_ids"].shape[1] < batch["input_ids"].shape[1]
    found = js.from_pretrained(BASE, mesh=js.make_mesh(tensor=2))(**short).logits_per_image
    expected = oracle.call(transformers.SiglipModel.from_pretrained(BASE), batch).logits_per_image
    assert_close(found, oracle.numpy(expected))
    assert found.argmax(1).tolist() == [0, 1, 2]


@pytest.fixture(scope="module")
def model():
    return js.from_config(config_for("SiglipModel"), rngs=nnx.Rngs(0))


def test_features_and_a_flag_that_came_through_jit(model):
    output = nnx.jit(lambda model, batch: model(**batch))(model, PAIRS | {"return_loss": True})
    text = model.get_text_features(PAIRS["input_ids"]).pooler_output
    image = model.get_image_features(PAIRS["pixel_values"]).pooler_output
    assert_close(
        (output.text_model_output.pooler_output, output.vision_model_output.pooler_output),
        (text, image),
    )
    assert output.loss > 0


def test_microbatches_do_not_cut_the_loss_of_a_wrapped_model(model):
    class Wrapper(nnx.Module):
        def __init__(self):
            self.inner = nnx.clone(model)

        def __call__(self, **batch):
            return self.inner(**batch, return_loss=True)

    loss, _ = js.value_and_grad(Wrapper(), PAIRS, microbatches=2, wrt=js.select("logit_bias"))
    assert loss == pytest.approx(float(model(**PAIRS, return_loss=True).loss), rel=1e-5)


def padded(token):
    return np.pad(SHORT, ((0, 0), (0, 2)), constant_values=token)


def files(settings, **tokenizer):
    contents = {"tokenizer_config.json": settings, "tokenizer.json": tokenizer}
    return {name: json.dumps(content).encode() for name, content in contents.items()}


@pytest.mark.oracle
def test_short_text_is_padded_by_its_tokenizer_s_token_in_every_call(tmp_path):
    theirs, folder = oracle.checkpoint("SiglipModel")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    for name, content in files({"pad_token": "<pad>"}, added_tokens=[PAD]).items():
        (tmp_path / name).write_bytes(content)
    expected = oracle.call(theirs, PAIRS | {"input_ids": padded(7)})
    model = js.from_pretrained(tmp_path, mesh=mesh_of(SHARDED))
    scores = nnx.jit(lambda model, batch: model(**batch).logits_per_text)
    assert_close(
        scores(model, PAIRS | {"input_ids": SHORT}), oracle.numpy(expected.logits_per_text)
    )
    pooled = model.get_text_features(SHORT).pooler_output
    assert_close(pooled, oracle.numpy(expected.text_model_output.pooler_output))
    tower = js.from_pretrained(tmp_path, cls=js.SiglipTextModel)
    np.testing.assert_array_equal(tower.prepare(input_ids=SHORT).input_ids, padded(7))


@pytest.mark.oracle
def test_the_pad_token_is_known_or_the_text_is_refused(tmp_path_factory):
    def prepared(files, length=6, **fields):
        folder = tmp_path_factory.mktemp("tower")
        config = config_for("SiglipTextModel")
        config.update({"max_position_embeddings": length} | fields)
        oracle.randomise(transformers.SiglipTextModel(config)).save_pretrained(folder)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        return js.from_pretrained(folder).prepare(input_ids=SHORT).input_ids

    older = files({"pad_token": PAD, "added_tokens_decoder": {"0": PAD}})
    np.testing.assert_array_equal(prepared(older, vocab_size=256_000), padded(0))
    np.testing.assert_array_equal(prepared({}, pad_token_id=3), padded(3))
    np.testing.assert_array_equal(prepared({}, length=4), SHORT)
    for unknown in ({"vocab_size": 256_000}, {"pad_token_id": None}):
        with pytest.raises(ValueError, match="4 tokens.*pad token.*'max_length', max_length=6"):
            prepared({}, **unknown)
    with pytest.raises(ValueError, match="does not pad on the right"):
        prepared(files({"padding_side": "left"}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"pixel_values": pixels(8, 14).transpose(0, 2, 3, 1)},
            r"\[batch, 3, 14, 14\].*channels-last",
        ),
        ({"pixel_values": pixels(8, 16)}, r"\[batch, 3, 14, 14\].*interpolate_pos_encoding"),
        ({"pixel_values": pixels(8, 14).astype("uint8")}, "normalise"),
        ({"pixel_values": pixels(3, 14), "return_loss": True}, "got 8 for 3"),
        ({"input_ids": SHORT, "attention_mask": SHORT > 0}, "leave out attention_mask"),
        ({"input_ids": SHORT, "position_ids": np.arange(4)}, "leave out position_ids"),
    ],
)
def test_bad_input(model, change, message):
    with pytest.raises(ValueError, match=message):
        model(**PAIRS | change)


@pytest.mark.parametrize(
    ("dtype", "activation", "mesh"),
    [
        ("float16", "gelu", None),
        wide("float16", "gelu", "tensor=2"),
        wide("bfloat16", "gelu_pytorch_tanh", "tensor=2"),
    ],
)
def test_a_vision_transformer_of_ones_own_learns(dtype, activation, mesh):
    sizes = {"image_size": (8, 12), "patch_size": 4, "num_channels": 5, "hidden_size": 16}
    mesh = mesh_of(mesh)
    model = js.VisionTransformer(
        **sizes,
        num_layers=2,
        num_heads=2,
        activation=activation,
        dtype=dtype,
        mesh=mesh,
        rngs=nnx.Rngs(0),
    )
    images = np.random.default_rng(0).normal(size=(4, 8, 12, 5))
    optimizer = js.place(nnx.Optimizer(model, optax.sgd(0.05), wrt=nnx.Param), mesh)

    def loss_fn(output, _):
        assert output.pooler_output.dtype == dtype
        return jnp.square(output.pooler_output.astype("f") - np.eye(4, 16)).sum(), 64

    @nnx.jit
    def step(model, optimizer):
        loss, grads = js.value_and_grad(model, {"images": images}, loss_fn=loss_fn)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(10)]
    assert losses[-1] < losses[0] / 4
    with pytest.raises(ValueError, match=r"\[batch, 8, 12, 5\], channels last"):
        model(images.transpose(0, 3, 1, 2))
