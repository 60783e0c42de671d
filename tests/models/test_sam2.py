"""SAM 2 beside PyTorch."""

import copy

import jax
import numpy as np
import pytest
import transformers
from flax import nnx
from safetensors.numpy import load_file
from skimage import data

import jaxshard as js
from jaxshard.models.sam import post_process_masks, prepare_inputs
from jaxshard.models.sam.table import FOURIER, POINT_FOURIER
from tests.support import adapters, assert_close, loss_and_grads, mesh_of, oracle, shard_shapes
from tests.support.sam import assert_a_mask_alone_keeps_the_spoon, assert_same_masks, pytorch_loss
from tests.support.vision import pixels

pytestmark = pytest.mark.oracle

TINY, VIDEO = "facebook/sam2.1-hiera-tiny", "Sam2VideoModel"
SCORED = ("pred_masks", "iou_scores", "object_score_logits")
_random = np.random.default_rng(0)
POINTS = {
    "input_points": _random.uniform(0, 64, (4, 2, 3, 2)),
    "input_labels": _random.integers(-1, 4, (4, 2, 3)),
}
BOXES = {"input_boxes": np.sort(_random.uniform(0, 64, (4, 2, 4)))}
MASKS = {"input_masks": _random.normal(size=(4, 1, 40, 11))}  # resized both ways
TRUE_MASKS = _random.integers(0, 2, (4, 2, 16, 16))
LEVELS = [_random.normal(size=(4, n, side, side)) for n, side in ((4, 16), (8, 8), (32, 4))]


@pytest.fixture(scope="module")
def pair():
    theirs, folder = oracle.checkpoint("Sam2Model")
    return theirs, js.from_pretrained(folder)


@pytest.mark.wide
def test_loss_and_every_gradient_on_a_pipeline_whose_tensor_axis_splits_one_head():
    theirs, folder = oracle.checkpoint("Sam2Model")
    model = js.from_pretrained(folder, mesh=mesh_of("fsdp=2,pipeline=2,tensor=2"))
    assert shard_shapes(model.vision_encoder.stack[0].attention.qkv.kernel[...]) == {(2, 12)}
    batch = {"pixel_values": pixels(4, 64), **POINTS, **BOXES, **MASKS}
    expected = oracle.loss_and_grads(theirs, batch, lambda out: pytorch_loss(TRUE_MASKS, out))
    found = loss_and_grads(model, batch | {"labels": TRUE_MASKS}, microbatches=2)
    oracle.assert_same_gradients(found, expected)


def test_a_large_image_goes_through_a_block_in_strips(pair):
    import torch

    theirs, model = pair
    block = model.vision_encoder.stack[1]
    hidden = _random.normal(size=(2, 96, 90, 8)).astype("f")
    expected = theirs.vision_encoder.backbone.blocks[1](torch.tensor(hidden))
    in_strips, whole = (  # a block that is asked for its attention takes the image whole
        jax.jit(call).lower(block, hidden).compile()
        for call in (lambda b, x: b(x), lambda b, x: b(x, output_attentions=True)[0])
    )
    assert_close(in_strips(block, hidden), oracle.numpy(expected))
    less, more = (program.memory_analysis().temp_size_in_bytes for program in (in_strips, whole))
    assert less < 0.6 * more


def test_the_encoder_s_outputs_at_another_size():
    neck = {"fpn_top_down_levels": [1], "num_feature_levels": 4}
    theirs, folder = oracle.checkpoint(
        "Sam2VisionModel", vision={"num_query_pool_stages": 2}, **neck
    )
    model = js.from_pretrained(folder, scan_layers=True)
    batch = {"pixel_values": pixels(2, 32, 48), "output_hidden_states": True}
    batch["output_attentions"] = True
    expected = jax.tree.map(oracle.numpy, dict(oracle.call(theirs, batch)))
    assert_close({**model(**batch)}, expected)
    with pytest.raises(ValueError, match="40 by 40, but .* multiples of 16"):
        model(pixels(1, 40))


def test_an_unstable_mask_gives_way_in_eval_mode_only():
    import torch

    theirs, folder = oracle.checkpoint("Sam2Model")
    theirs, batch = copy.deepcopy(theirs), {**POINTS, "multimask_output": False}
    batch["attention_similarity"] = _random.normal(size=(1, 1, 1, 16))
    batch["target_embedding"] = _random.normal(size=(1, 1, 32))
    levels = [torch.tensor(level).float() for level in LEVELS]
    single = oracle.call(theirs.train(), batch, image_embeddings=levels)
    inner, outer = ((single.pred_masks > edge).sum((-1, -2)).numpy() for edge in (0.3, -0.3))
    decoder = {"dynamic_multimask_stability_delta": 0.3}
    decoder["dynamic_multimask_stability_thresh"] = float(np.mean(inner / outer))
    vars(theirs.mask_decoder).update(decoder)
    steadied = oracle.call(theirs.eval(), batch, image_embeddings=levels)
    assert 0 < (steadied.iou_scores == single.iou_scores).float().mean() < 1
    model = js.from_pretrained(folder, mask_decoder_config=decoder)
    for expected in (steadied, single):
        found = model(image_embeddings=LEVELS, **batch)
        assert_close([found[n] for n in SCORED], [oracle.numpy(expected[n]) for n in SCORED])
        model.train()


def test_padded_prompts_give_what_pytorch_gives_for_each_alone(pair):
    import torch

    theirs, model = pair
    points, box = [(3, 4), (50, 9)], (2, 2, 40, 17)
    padded = js.models.sam.pad_prompts([[points, [], []]], boxes=[[None, box, None]])
    levels = [level[:1].astype("f") for level in LEVELS]
    found = model(image_embeddings=levels, **padded).pred_masks
    alone = [{"input_points": np.float32([[points]])}, {"input_boxes": np.float32([[box]])}, {}]
    for number, prompt in enumerate(alone):
        expected = oracle.call(theirs, prompt, image_embeddings=list(map(torch.tensor, levels)))
        assert_close(found[:, number], oracle.numpy(expected.pred_masks)[:, 0])


@pytest.mark.wide
def test_a_video_checkpoint_keeps_its_tracker_through_lora_and_a_new_size(tmp_path):
    video, folder = oracle.checkpoint(VIDEO)
    base = transformers.Sam2Model.from_pretrained(folder)
    theirs = adapters.with_noise(base, target_modules=["qkv", "attn.proj", "blocks.2.proj"])
    theirs.save_pretrained(tmp_path / "theirs")
    model, batch = js.from_pretrained(tmp_path / "theirs"), {"pixel_values": pixels(4, 64), **BOXES}
    assert type(model) is js.Sam2Model
    assert set(js.state_dict(nnx.state(model, nnx.LoRAParam))) == adapters.trained(theirs)

    def masks(pytorch_model):
        return oracle.numpy(oracle.call(pytorch_model, batch).pred_masks)

    assert not np.allclose(masks(theirs), masks(base), atol=0.01)
    js.save_lora(model, tmp_path / "ours")
    assert_close(masks(adapters.opened(base, tmp_path / "ours")), masks(theirs), 1e-6)
    js.merge_lora(model)
    js.save_pretrained(model, tmp_path / "merged")
    assert_close(masks(oracle.reopen(tmp_path / "merged", "Sam2Model")), masks(theirs))

    (tmp_path / "merged/processor_config.json").write_text('{"target_size": 64}')
    smaller = js.from_pretrained(tmp_path / "merged", image_size=32)
    js.save_pretrained(smaller, tmp_path / "smaller")
    reopened = oracle.reopen(tmp_path / "smaller", VIDEO)
    assert (reopened.image_size, reopened.prompt_encoder.mask_input_size) == (32, (8, 8))
    assert prepare_inputs(smaller, data.coffee())["pixel_values"].shape == (1, 3, 32, 32)
    for name, value in video.state_dict().items():
        assert reopened.state_dict()[name].equal(value) or ".backbone.blocks." in name, name


def test_the_encoder_loads_from_a_whole_model(tmp_path):
    video, folder = oracle.checkpoint(VIDEO)
    js.save_pretrained(js.from_pretrained(folder, cls=js.Sam2VisionModel), tmp_path)
    for name, value in oracle.reopen(tmp_path, "Sam2VisionModel").state_dict().items():
        assert value.equal(video.vision_encoder.state_dict()[name]), name


def test_an_export_lacks_what_was_ignored_but_for_the_matrix_that_transformers_4_omits(tmp_path):
    absent = ["memory_attention.*", POINT_FOURIER]
    model = js.from_pretrained(oracle.checkpoint(VIDEO)[1], ignore_tensors=absent)
    js.save_pretrained(model, tmp_path, dtype="float16")
    saved = load_file(tmp_path / "model.safetensors")
    assert {name.split(".")[0] for name in saved if name.startswith("memory")} == {
        "memory_encoder",
        "memory_temporal_positional_encoding",
    }
    assert {array.dtype.name for array in saved.values()} == {"float16"}
    np.testing.assert_array_equal(saved[POINT_FOURIER], saved[FOURIER])


@pytest.mark.wide
def test_real_weights(optimised):
    import torch

    model, theirs = (
        js.from_pretrained(TINY, mesh=js.make_mesh(tensor=2)),
        transformers.Sam2Model.from_pretrained(TINY),
    )
    assert shard_shapes(model.vision_encoder.stack[0].attention.qkv.kernel[...]) == {(96, 144)}
    image, points, labels = data.coffee(), [(290, 150), (330, 320)], [1, 0]
    box = (170, 15, 410, 300)
    batch = prepare_inputs(model, image, points=[points], labels=[labels], boxes=[box])
    with torch.no_grad():
        expected = oracle.call(theirs, batch)
    masks = torch.nn.functional.interpolate(expected.pred_masks[0], (400, 600), mode="bilinear") > 0
    predictor = js.SamPredictor(model, image)
    found = predictor.predict(points, labels, box)
    scored = [oracle.numpy(expected[name])[0, 0] for name in SCORED[:2]]
    assert_close([found.logits, found.scores], scored)
    assert_same_masks(found.masks, masks.numpy()[0])
    (again,) = post_process_masks(found.logits[None, None], batch["original_sizes"], None)
    assert (again == found.masks).all()
    assert_a_mask_alone_keeps_the_spoon(predictor)
