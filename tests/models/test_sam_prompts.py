"""What surrounds SAM: ragged prompts, the predictor, automatic masks. None of it needs PyTorch."""

import functools

import jax
import numpy as np
import pytest
import transformers
from flax import nnx
from PIL import Image
from skimage import data

import jaxshard as js
from jaxshard.layers.mode import RunMode, running_with
from jaxshard.models import sam
from jaxshard.models.sam.masks import bounding_box, stability, suppress_overlaps
from tests.support import SHARDED, assert_close, compilations, config_for, mesh_of
from tests.support.adapters import with_lora
from tests.support.files import reconfigure
from tests.support.vision import pixels

PHOTOGRAPH = data.chelsea()[::10, ::10]  # 30 high, 46 wide
EMBEDDINGS = np.random.default_rng(0).normal(size=(2, 32, 5, 5)).astype("f")
SQUARE = np.pad(np.ones((8, 10), bool), ((4, 8), (6, 4)))
LOGITS = np.where(SQUARE, 10, -10).astype("f")


@pytest.fixture(scope="module")
def model():
    model = js.from_config(
        config_for("SamModel", vision={"attention_dropout": 0.5}), rngs=nnx.Rngs(0)
    )
    random = np.random.default_rng(0)
    noisy = jax.tree.map(
        lambda a: np.asarray(a) + 0.2 * random.normal(size=a.shape).astype("f"),
        nnx.state(model, nnx.Param),
    )
    nnx.update(model, jax.device_put(noisy))
    return model


@pytest.mark.wide
def test_ragged_prompts_give_what_each_gives_alone(model):
    points = [[[(3, 4), (9, 9), (15, 2)], []], [[(7, 7)]]]
    labels, boxes = [[[1, 0, 1], []], [[1]]], [[None, (2, 2, 12, 17)], [None]]
    true = np.random.default_rng(0).integers(0, 2, (2, 2, 20, 20))
    together = model(
        image_embeddings=EMBEDDINGS, labels=true, **sam.pad_prompts(points, labels, boxes)
    )
    alone = {
        (0, 0): {"input_points": [points[0][0]], "input_labels": [labels[0][0]]},
        (0, 1): {"input_boxes": [[boxes[0][1]]]},
        (1, 0): {"input_points": [points[1][0]]},
    }
    losses = []
    for (image, number), prompt in alone.items():
        one = model(
            image_embeddings=EMBEDDINGS[image, None], labels=true[image, number, None], **prompt
        )
        assert_close(together.pred_masks[image, number], one.pred_masks[0, 0], 1e-5)
        assert_close(together.iou_scores[image, number], one.iou_scores[0, 0], 1e-5)
        losses.append(one.loss)
    assert together.loss == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.wide
def test_the_processor_output_with_labels_trains_all_but_the_fourier_matrix(model):
    sizes = {"size": {"longest_edge": 20}, "pad_size": {"height": 20, "width": 20}}
    sizes |= {f"mask_{name}": size for name, size in sizes.items()}
    processor = transformers.SamProcessor(transformers.SamImageProcessorPil(**sizes))
    true = 255 * (PHOTOGRAPH[..., 0] > 150).astype("uint8")
    batch = processor(
        PHOTOGRAPH, segmentation_maps=true, input_points=[[[9, 9]]], return_tensors="np"
    )
    loss, grads = nnx.eval_shape(lambda model: js.value_and_grad(model, batch), model)
    assert loss.shape == ()
    assert len(jax.tree.leaves(grads)) == len(jax.tree.leaves(nnx.state(model, nnx.Param)))
    assert "fourier" not in grads["prompt_encoder"]
    assert "shared_image_embedding.positional_embedding" in js.state_dict(model)
    ours = sam.prepare_inputs(model, PHOTOGRAPH, points=[[(9, 9)]], true_masks=[true])
    for name, theirs in {**batch, "labels": batch["labels"] > 0}.items():
        np.testing.assert_allclose(ours[name].ravel(), theirs.ravel(), atol=1e-5, err_msg=name)
    masks = sam.post_process_masks(
        model(**batch).pred_masks, batch["original_sizes"], batch["reshaped_input_sizes"]
    )
    assert np.mean(masks[0][0] == js.SamPredictor(model, PHOTOGRAPH).predict((9, 9)).masks) > 0.999


@pytest.mark.wide
def test_attention_dropout_does_not_depend_on_the_mesh():
    def dropped(mesh, microbatches):
        config = config_for(
            "SamVisionModel", vision={"attention_dropout": 0.5, "num_hidden_layers": 2}
        )
        encoder = js.from_config(config, mesh=mesh, rngs=nnx.Rngs(0))
        encoder.train()
        with running_with(RunMode(microbatches=microbatches)):
            return np.asarray(encoder(pixels(4, 20), output_attentions=True).attentions[0])

    alone = dropped(None, 1)
    assert (alone == 0).mean() == pytest.approx(0.5, abs=0.03)
    assert_close(dropped(mesh_of(SHARDED), 2), alone)


@pytest.mark.wide
def test_nor_does_that_of_an_adapter_after_the_windows_are_joined():
    def dropped(mesh, microbatches):
        config = config_for("SamVisionModel", vision={"num_hidden_layers": 2})
        encoder = js.from_config(config, mesh=mesh, rngs=nnx.Rngs(0))
        with_lora(encoder, targets=["attn.proj"], dropout=0.5).train()
        with running_with(RunMode(microbatches=microbatches)):
            return [
                encoder(pixels(4, 20), output_hidden_states=True).hidden_states[1] for _ in "ab"
            ]

    first, second = dropped(None, 1)
    assert not np.allclose(first, second)
    assert_close(dropped(mesh_of(SHARDED), 2), [first, second])


def test_a_click_compiles_nothing(model):
    predictor = js.SamPredictor(model, PHOTOGRAPH)
    with compilations() as first:
        before = predictor.predict((5, 5), multimask_output=False)
    with compilations() as later:
        predictor.predict([(5, 5), (20, 9), (40, 25)], [1, 0, 1], multimask_output=False)
        predictor.predict(box=(3, 3, 30, 20), multimask_output=False)
        predictor.set_image(PHOTOGRAPH[:, :20])
        after = predictor.predict((5, 5), box=(3, 3, 15, 20), multimask_output=False)
    assert first and not later
    assert (before.masks.shape, after.masks.shape) == ((1, 30, 46), (1, 30, 20))
    refined = predictor.predict((5, 5), mask=after.logits[0], multimask_output=False)
    assert (refined.logits != predictor.predict((5, 5), multimask_output=False).logits).any()


def test_each_mask_of_a_batch_is_read_as_what_it_is(model):
    soft = np.linspace(-4, 4, 400, dtype="f").reshape(20, 20)
    pairs = [(form, LOGITS) for form in (SQUARE, 255 * SQUARE, 2 * SQUARE - 1, LOGITS)]
    pairs += [(1 / (1 + np.exp(-soft)), soft), (soft + 5, soft + 5), (0 * soft, 0 * soft)]
    given, expected = (np.array(each, "f") for each in zip(*pairs, strict=True))

    def read(masks):
        embeddings = np.repeat(EMBEDDINGS[:1], len(masks), 0)
        return model.prepare(image_embeddings=embeddings, input_masks=masks).prompts.masks[..., 0]

    for call in (read, jax.jit(read)):
        np.testing.assert_allclose(call(given), expected, atol=1e-4)
    for dtype in (bool, "u1"):
        masks = np.array([SQUARE, SQUARE & False], dtype)
        np.testing.assert_array_equal(read(masks), [LOGITS, np.full_like(LOGITS, -10)])


def test_a_binary_mask_alone_gets_its_box_and_logits_do_not(model):
    batch = {"image_embeddings": EMBEDDINGS, "labels": np.array([SQUARE, SQUARE])}
    step = nnx.jit(lambda model, masks: model(**batch, input_masks=masks))
    found = step(model, np.array([SQUARE, LOGITS], "f"))
    logits = {"input_masks": np.array([LOGITS, LOGITS])}
    boxed = model(**batch, **logits, input_boxes=[[(6, 4, 16, 12)], [(-10,) * 4]])
    assert_close(found.pred_masks[0], boxed.pred_masks[0], 1e-5)
    assert_close(found.pred_masks[1], model(**batch, **logits).pred_masks[1], 1e-5)
    assert found.loss_count == 2
    clicked = model.prepare(**batch, input_masks=batch["labels"], input_points=np.ones((2, 1, 2)))
    assert not clicked.prompts.has_box.any()


def test_a_mask_of_the_image_s_size_lies_over_the_image(model):
    image, mask = PHOTOGRAPH[:20, :40], np.kron(SQUARE[:10], np.ones((2, 2), bool))
    expected = SQUARE & (np.arange(20) < 10)[:, None]  # the rest is padding

    def prompts(mask, **more):
        return model.prepare(**sam.prepare_inputs(model, image, mask=mask, **more)).prompts

    for form in (mask, mask[None], Image.fromarray(mask), 255.0 * mask, 20.0 * mask - 10):
        for found in (prompts(form), prompts(form, points=[[(9, 9)]])):
            np.testing.assert_array_equal(found.masks[0, ..., 0] > 0, expected)
        assert prompts(form).boxes.tolist() == [[[6, 4, 16, 10]]]
    assert (prompts(mask & False).masks == -10).all()
    predictor = js.SamPredictor(model, image)
    boxed = predictor.predict(mask=mask, box=(12, 8, 32, 20))
    assert_close(predictor.predict(mask=mask).logits, boxed.logits, 1e-5)
    with pytest.raises(ValueError, match=r"shape \(3, 20, 40\). Give one mask"):
        predictor.predict(mask=[mask] * 3)


def test_several_boxes_give_what_each_gives_alone(model):
    predictor, boxes = js.SamPredictor(model, PHOTOGRAPH), [(3, 3, 30, 20), (20, 9, 44, 28)]
    predict = functools.partial(predictor.predict, multimask_output=False)
    first = predict(box=np.array(boxes))
    points, labels, masks = [[(5, 5), (9, 9)], []], [[1, 0], []], first.logits[:, 0]
    second = predict(points, labels, boxes, mask=masks)
    for n, box in enumerate(boxes):
        refined = predict(points[n], labels[n], box, mask=masks[n])
        for together, alone in ((first, predict(box=box)), (second, refined)):
            np.testing.assert_equal([field[n] for field in together], list(alone))
    assert first.masks.shape == (2, 1, 30, 46)
    assert [field.shape for field in predict(box=[])] == [field[:0].shape for field in first]
    with pytest.raises(ValueError, match="2 boxes, so points must have an entry for each"):
        predict([(5, 5)], box=boxes)
    with pytest.raises(ValueError, match="give each its own points"):
        predict((5, 5), box=boxes)


def test_the_predictor_prepares_images_as_told(model, tmp_path):
    js.save_pretrained(model, tmp_path)
    settings = '{"do_normalize": false, "do_resize": false}'
    (tmp_path / "preprocessor_config.json").write_text(settings)
    model = js.from_pretrained(tmp_path)
    small, expected = PHOTOGRAPH[:12, :20], np.zeros((1, 3, 20, 20), "f")
    expected[0, :, :12] = small.transpose(2, 0, 1) / 255
    predictor = js.SamPredictor(model, small.astype("u2") * 16, value_range=(0, 4080))
    assert_close(predictor.image_embeddings, model.get_image_embeddings(expected), 1e-6)


def test_an_untied_config_with_one_fourier_matrix_shares_it(model, tmp_path):
    js.save_pretrained(model, tmp_path)
    reconfigure(tmp_path, tie_word_embeddings=False)
    assert js.from_pretrained(tmp_path).config.tie_word_embeddings


def test_automatic_masks_pass_every_filter(model):
    predictor = js.SamPredictor(model, PHOTOGRAPH)
    grid = {"points_per_side": 3, "points_per_batch": 4}
    everything = predictor.automatic_masks(**grid, min_score=-99, min_stability=0, max_overlap=1)
    assert len(everything) == 27
    best = everything[0]
    clicked = predictor.predict(best.point)
    assert (clicked.masks[clicked.scores.argmax()] == best.mask).all()
    score, steady = (
        np.median([getattr(s, name) for s in everything]) for name in ("score", "stability")
    )
    some = predictor.automatic_masks(**grid, min_score=score, min_stability=steady, max_overlap=1)
    assert [s[1:] for s in some] == [
        s[1:] for s in everything if s.score >= score and s.stability >= steady
    ]
    assert (
        len(predictor.automatic_masks(**grid, min_score=-99, min_stability=0, max_overlap=0.3)) < 27
    )
    assert predictor.automatic_masks(**grid, min_score=99) == []


def test_mask_arithmetic():
    logits = np.array([[-3, 0.5, 2], [-3, -0.5, 2], [-3, -3, -3]])
    assert (stability(logits), bounding_box(logits > 0)) == (0.5, (1, 0, 3, 2))
    boxes = np.array([[0, 0, 10, 10], [0, 0, 10, 8], [0, 0, 10, 5], [20, 20, 30, 30]])
    assert suppress_overlaps(boxes, np.array([0.8, 0.9, 0.7, 0.95]), 0.7) == [3, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_points": np.ones((2, 2))}, r"\[2, prompts, points, 2\]"),
        (
            {"input_points": np.ones((2, 3, 2)), "input_boxes": np.ones((2, 3, 4))},
            r"\[2, 3, points, 2\]",
        ),
        ({"input_points": np.ones((2, 3, 3, 2)), "input_labels": np.ones((2, 3))}, r"\(2, 3, 3\)"),
        ({"input_points": np.ones((2, 1, 2)), "input_labels": [[2], [1]]}, r"holds \[1, 2\]"),
        ({"input_boxes": np.ones((2, 4))}, r"\[2, prompts, 4\]"),
        ({"input_masks": np.ones((2, 1, 5, 5))}, r"\[2, 1, 20, 20\]"),
        ({"input_boxes": np.ones((2, 3, 4)), "labels": np.ones((2, 20, 20))}, r"\(2, 3, 20, 20\)"),
        ({"image_embeddings": None, "pixel_values": pixels(1, 24)}, r"\[batch, 3, 20, 20\]"),
        ({"image_embeddings": None, "pixel_values": np.ones((1, 20, 20, 3))}, "channels-last"),
        ({"image_embeddings": EMBEDDINGS.T}, r"\[batch, 32, 5, 5\]"),
    ],
)
def test_bad_shapes(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model(**{"image_embeddings": EMBEDDINGS} | arguments)


def test_bad_clicks(model):
    with pytest.raises(ValueError, match="set_image"):
        js.SamPredictor(model).predict((1, 1))
    with pytest.raises(ValueError, match="46 wide and 30 high"):
        js.SamPredictor(model, PHOTOGRAPH).predict((20, 40))
