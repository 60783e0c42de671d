"""`Sam2VideoModel` on batches of clips: its loss and gradients beside PyTorch's, and exports."""

import copy

import jax
import numpy as np
import optax
import pytest
import transformers
from flax import nnx

import jaxshard as js
from jaxshard.models.sam import prepare_inputs
from jaxshard.models.sam2_video import memory_encoder, steps
from tests.support import (
    PIPELINED,
    SHARDED,
    assert_close,
    loss_and_grads,
    mesh_of,
    oracle,
    video,
    wide,
)
from tests.support.sam import pytorch_loss

pytestmark = pytest.mark.oracle

_random = np.random.default_rng(0)
PIXELS = _random.normal(size=(4, 5, 3, 64, 64)).astype("f")
LABELS = _random.integers(0, 2, (4, 5, 2, 16, 16))
LABELS[0, 2, 0] = LABELS[1, 0, 1] = 0  # one object hides, and one is padding if masks prompt
CLICKS = {"input_points": _random.uniform(0, 64, (4, 2, 2, 2)), "input_labels": np.ones((4, 2, 2))}
CLICKS["input_labels"][:, 0, 1] = CLICKS["input_labels"][1, 1] = -10  # one click, two, and none


def load(mesh=None, **options):
    folder = video.checkpoint()[1]
    return js.from_pretrained(folder, cls=js.Sam2VideoModel, mesh=mesh_of(mesh), **options)


@pytest.fixture
def unrounded(monkeypatch):
    """Float32 memories. One element that rounds the other way moves a gradient by 0.3%."""
    monkeypatch.setattr(memory_encoder, "straight_through", lambda exact, rounded: exact)
    monkeypatch.setattr(steps, "_MEMORY_DTYPE", np.float32)
    jax.clear_caches()  # other tests trace the same functions
    yield
    jax.clear_caches()


def pytorch_loss_and_grads(batch):
    """transformers has no loss, so this runs its tracking step with gradients, object by object."""
    import torch

    model, losses, seen = copy.deepcopy(video.checkpoint()[0]).eval(), [], {}
    model.mask_decoder.dynamic_multimask_via_stability = False
    model.mask_decoder.register_forward_hook(lambda *call: seen.update(decoded=call[2]))
    model.memory_encoder.register_forward_hook(lambda *call: seen.update(memory=call[2][0]))
    for clip, number in np.ndindex(len(batch["labels"]), 2):
        true = batch["labels"][clip, :, number]
        prompt = {"point_inputs": None, "mask_inputs": None}
        if "input_points" in batch:
            points, kinds = (torch.tensor(batch[n][clip, number]).float() for n in CLICKS)
            points, kinds = points[kinds > 0][None, None], kinds[kinds > 0].int()[None, None]
            prompt["point_inputs"], is_real = {"point_coords": points, "point_labels": kinds}, kinds
        else:
            is_real = torch.tensor(true[:1, None]).float()
            full = torch.nn.functional.interpolate(is_real, 64, mode="bilinear")
            prompt["mask_inputs"] = (full >= 0.5).float()
        frames = torch.tensor(batch["pixel_values"][clip])
        session = transformers.Sam2VideoInferenceSession(frames, dtype=torch.float32)
        session.obj_id_to_idx(0)
        for frame in range(len(frames) if is_real.any() else 0):
            given = {name: None if frame else value for name, value in prompt.items()}
            out = model._run_single_frame_inference(
                session, frame, 0, 1, not frame, **given, reverse=False
            )
            masks, scores, _, score = seen["decoded"]
            image = model._prepare_vision_features(session, frame, 1)[0][-1]
            _, out["maskmem_pos_enc"] = model._encode_new_memory(
                image, out["high_res_masks"], out["object_score_logits"][0], not frame
            )
            out["maskmem_features"] = seen["memory"].flatten(2).permute(2, 0, 1)  # not rounded
            session.store_output(0, frame, output_value=out, is_conditioning_frame=not frame)
            if given["mask_inputs"] is None:
                is_there = torch.tensor(float(true[frame].any()))
                loss = torch.nn.functional.binary_cross_entropy_with_logits(score.sum(), is_there)
                output = transformers.utils.ModelOutput(pred_masks=masks, iou_scores=scores)
                losses.append(loss + (is_there and pytorch_loss(true[None, None, frame], output)))
    (loss := sum(losses) / len(losses)).backward()
    named = model.named_parameters()
    return loss.item(), {name: oracle.numpy(p.grad) for name, p in named if p.grad is not None}


@pytest.mark.parametrize(
    ("prompts", "mesh", "options"),
    [
        ({}, None, {}),
        wide({}, SHARDED, {"remat": True}),
        wide(CLICKS, PIPELINED, {"scan_layers": True}),
    ],
)
def test_loss_and_every_gradient(prompts, mesh, options, unrounded):
    batch = {"pixel_values": PIXELS, "labels": LABELS, **prompts}
    batch = {name: array[: 4 if mesh else 2] for name, array in batch.items()}
    wrt = nnx.Param if mesh else js.select("memory_*")  # which compiles sooner
    loss, grads = loss_and_grads(load(mesh, **options), batch, wrt=wrt)
    their_loss, theirs = pytorch_loss_and_grads(batch)
    theirs = theirs if mesh else {name: theirs[name] for name in theirs.keys() & grads.keys()}
    assert np.abs(theirs["memory_encoder.projection.weight"]).max() > 0
    # Softmax cancels the bias of a key that is not rotated, and the rest are never used.
    cancelled = [n for n in theirs if n.endswith("k_proj.bias") and "memory_attention" not in n]
    assert not any(grads[name].any() for name in grads.keys() - theirs.keys())
    assert_close(loss, their_loss)
    assert_close(*({n: side[n] for n in theirs.keys() - cancelled} for side in (grads, theirs)))


@pytest.mark.wide
def test_a_call_on_a_clip_gives_what_the_predictor_does(unrounded):
    model, frames, box = load(), video.noise(9), (20, 4, 50, 30)
    rows = [prepare_inputs(model, frame, boxes=[box]) for frame in frames]
    pixels = np.stack([row["pixel_values"] for row in rows], 1)
    output = model(pixels, input_boxes=rows[0]["input_boxes"])
    tracker = js.Sam2VideoPredictor(model, frames)
    tracker.add_prompt(0, 1, box=box)
    assert_close(list(output.pred_masks[0]), [each.logits for each in tracker.propagate()])
    image = js.from_pretrained(video.checkpoint()[1])
    assert_close(model(**rows[0]).pred_masks, image(**rows[0]).pred_masks, 1e-6)


@pytest.mark.wide
def test_lora_trains_with_dropout_and_remat_and_the_export_opens_in_transformers(tmp_path):
    rates = {"memory_attention_dropout": 0.1, "memory_attention_rope_dropout": 0.1}
    model, batch = load(remat=True, **rates), {"pixel_values": PIXELS, "labels": LABELS}
    js.add_lora(model, rank=2, alpha=4, targets="memory_.*(v_proj|conv1)", rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.LoRAParam)

    @js.jit
    def step(model, optimizer):
        loss, grads = js.value_and_grad(model, batch, wrt=nnx.LoRAParam, microbatches=2)
        optimizer.update(model, grads)
        return loss

    model.train()
    losses = [float(step(model, optimizer)) for _ in range(6)]
    assert losses[-1] < losses[0]
    assert all(array.any() for array in jax.tree.leaves(nnx.state(model, nnx.LoRAParam)))
    js.save_lora(model, tmp_path / "adapter")
    tracker = js.Sam2VideoPredictor(js.from_pretrained(tmp_path / "adapter"), video.noise(6))
    js.merge_lora(model)
    js.save_pretrained(model, tmp_path / "merged")
    theirs = video.PyTorchTracker(
        oracle.reopen(tmp_path / "merged", "Sam2VideoModel"), video.noise(6)
    )
    for each in (tracker, theirs):
        each.add_prompt(0, 1, points=[(9, 9)])
    assert_close([each.logits for each in tracker.propagate()], list(theirs.propagate()), 2**-8)


def test_a_call_that_does_not_fit_is_refused():
    model = load()
    for message, arguments in {
        "Say what to track": {},
        r"must be \(4, 5, 2, 16, 16\)": {"labels": LABELS[:, 1:], **CLICKS},
        "come with no points or boxes": {"input_masks": LABELS[:, 0], **CLICKS},
        "clips must be": {"pixel_values": PIXELS[..., :32], **CLICKS},
        "holds -1": {"labels": -LABELS},
    }.items():
        with pytest.raises(ValueError, match=message):
            model(**{"pixel_values": PIXELS} | arguments)
    with pytest.raises(ValueError, match="memory_fuser_padding = 2, which must be"):
        load(memory_fuser_padding=2)
