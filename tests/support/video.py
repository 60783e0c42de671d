"""A tiny SAM 2 that tracks, clips made from photographs, and transformers' tracker."""

import functools
import itertools
import tempfile

import numpy as np
import transformers
from skimage import data

from jaxshard.models.sam.preprocessing import Stretching
from tests.support import oracle
from tests.support.vision import HIERA

WIDTH = 128  # so that a pointer is two of the memory's tokens
_FOLDERS = tempfile.TemporaryDirectory()


def tiny_config(**overrides):
    hiera = HIERA | {"blocks_per_stage": [1] * 4, "global_attention_blocks": []}
    vision = {"backbone_config": hiera, "backbone_channel_list": [24, 16, 12, 8]}
    vision |= {"fpn_hidden_size": WIDTH, "backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]}
    decoder = {"hidden_size": WIDTH, "mlp_dim": 20, "num_attention_heads": 2}
    widths = ("memory_attention_hidden_size", "memory_encoder_hidden_size")
    fields = dict.fromkeys((*widths, "mask_downsampler_embed_dim", "memory_fuser_embed_dim"), WIDTH)
    fields |= {"image_size": 64, "memory_attention_rope_feat_sizes": [4, 4]}
    fields |= {"memory_attention_num_layers": 2, "memory_attention_feed_forward_hidden_size": 8}
    fields |= {"memory_fuser_num_layers": 1, "memory_fuser_intermediate_dim": 8}
    fields |= {"memory_fuser_kernel_size": 3, "memory_fuser_padding": 1}
    fields |= {"memory_attention_dropout": 0.0, "memory_attention_rope_dropout": 0.0}
    fields |= {"num_maskmem": 3, "max_object_pointers_in_encoder": 5}
    return transformers.Sam2VideoConfig(
        vision_config=vision,
        mask_decoder_config=decoder | {"iou_head_hidden_dim": 8},
        prompt_encoder_config={"hidden_size": WIDTH, "image_size": 64},
        architectures=["Sam2VideoModel"],
        **fields | overrides,
    )


@functools.cache
def checkpoint(**overrides):
    """A random PyTorch model and its folder. It loses objects now and then, unless overridden."""
    import torch

    torch.manual_seed(0)
    model = oracle.randomise(transformers.Sam2VideoModel(tiny_config(**overrides)), 0.12)
    # Small tokens come out of the decoder's first attention nearly alike. Then its masks are alike
    # too, and the gradients of the attention to them cancel down to rounding errors.
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.weight.data *= 8
    bias = model.mask_decoder.pred_obj_score_head.proj_out.bias
    bias.data += 20
    if not overrides:
        tracker = PyTorchTracker(model, noise(8))
        tracker.add_prompt(0, 1, points=[(9, 9)])
        list(tracker.propagate())
        scores = sorted(tracker.held(1, n)["object_score_logits"].item() for n in range(8))
        bias.data -= np.mean(scores[1:3])
    model.save_pretrained(folder := tempfile.mkdtemp(dir=_FOLDERS.name))
    return model, folder


def noise(count, height=40, width=56):
    """Frames of coloured blocks, each unlike the last."""
    blocks = np.random.default_rng(0).integers(0, 256, (count, height // 8, width // 8, 3), "u1")
    return list(blocks.repeat(8, 1).repeat(8, 2))


def photographs(count):
    """A cup of coffee, over which a cat's face passes behind a wall. Also the face's masks."""
    table, cat, wall = data.coffee(), data.chelsea()[60:280:2, 130:350:2], data.astronaut()
    disc = np.hypot(*np.mgrid[-55:55, -55:55]) < 52
    frames, masks = [], []
    for number in range(count):
        frame, mask = table[20:380, number : number + 560].copy(), np.zeros((360, 560), bool)
        left = 15 + 430 * number // (count - 1)
        mask[240:350, left : left + 110] = disc
        frame[mask] = cat[disc]
        frame[235:, 210:370], mask[235:, 210:370] = wall[:125, 340:500], False
        frames.append(frame)
        masks.append(mask)
    return frames, masks


def back_and_forth(tracker, masks):
    """Follows the cat from a mask and the cup from a click through 30 `photographs`.

    It goes backwards from frame 7, and then forwards, with a correction in frame 22.
    """
    yield tracker.add_prompt(7, 1, mask=masks[7])
    yield tracker.add_prompt(7, 2, points=[(285, 130)])
    yield from tracker.propagate(7, reverse=True)
    yield from itertools.islice(tracker.propagate(7), 16)
    yield tracker.add_prompt(22, 2, box=(148, 0, 390, 232), points=[(90, 200)], labels=[0])
    yield from tracker.propagate(23)


class PyTorchTracker:
    """transformers' session, with the methods of `Sam2VideoPredictor`. Results are logits."""

    def __init__(self, model, frames):
        import torch

        self.model, self.side, self.size = model, model.config.image_size, frames[0].shape[:2]
        prepare = Stretching.from_files({}, self.side)  # transformers' own needs torchvision
        video = torch.tensor(np.stack([prepare(frame).pixels for frame in frames]))
        self.session = transformers.Sam2VideoInferenceSession(video, dtype=torch.float32)

    def add_prompt(self, frame, object_id, points=(), labels=None, box=(), mask=None, **options):
        import torch

        session, index = self.session, self.session.obj_id_to_idx(object_id)
        session.remove_point_inputs(index, frame)
        session.remove_mask_inputs(index, frame)
        if mask is None:
            places = np.reshape([*box, *np.ravel(points)], (1, 1, -1, 2))
            kinds = [2, 3][: len(box)] + ([1] * len(points) if labels is None else labels)
            places = torch.tensor(places * self.side / self.size[::-1], dtype=torch.float32)
            inputs = {"point_coords": places, "point_labels": torch.tensor([[kinds]])}
            session.add_point_inputs(index, frame, inputs)
        else:
            resized = torch.nn.functional.interpolate(
                torch.tensor(mask)[None, None].float(), self.side, mode="bilinear", antialias=True
            )
            session.add_mask_inputs(index, frame, (resized >= 0.5).float())
        session.obj_with_new_inputs = [object_id]
        # transformers also tracks the other objects in this frame and remembers them. Undo that.
        others = [held for n, held in session.output_dict_per_obj.items() if n != index]
        before = [dict(held["non_cond_frame_outputs"]) for held in others]
        output = self.model(session, frame_idx=frame, **options)
        for held, tracked in zip(others, before, strict=True):
            held["non_cond_frame_outputs"] = tracked
        return oracle.numpy(output.pred_masks[:, 0])

    def held(self, object_id, frame):
        """What the session remembers of an object in a frame."""
        held = self.session.output_dict_per_obj[self.session.obj_id_to_idx(object_id)]
        return held["cond_frame_outputs"].get(frame) or held["non_cond_frame_outputs"][frame]

    def propagate(self, start=None, reverse=False):
        for output in self.model.propagate_in_video_iterator(self.session, start, reverse=reverse):
            yield oracle.numpy(output.pred_masks[:, 0])
