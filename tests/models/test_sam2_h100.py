"""The tracker's step, compiled for H100s that are not there."""

import math
import re

import jax
import pytest
import transformers

from jaxshard.core.trees import eval_view
from jaxshard.models.sam.prompts import Prompts
from jaxshard.models.sam2_video import Sam2VideoModel, steps
from jaxshard.models.sam2_video.memory_attention import Memory
from tests.support import h100

pytestmark = [pytest.mark.h100, pytest.mark.each_jax, pytest.mark.wide]

PATCHES, SLOTS, POINTERS = 4096, 7, 16


def test_each_gpu_reads_its_object_s_memory_in_a_kernel_for_its_share_of_the_queries():
    config = transformers.Sam2VideoConfig(memory_attention_num_layers=1)
    model = eval_view(h100.model(config, h100.mesh(data=4, tensor=2), cls=Sam2VideoModel))

    def array(*shape, dtype="bfloat16"):
        return h100.array(model.mesh, shape, dtype)

    levels = array(1, 256, 256, 32), array(1, 128, 128, 64), array(1, 64, 64, 256)
    memory = Memory(
        [[array(PATCHES, 64)] * SLOTS] * 4,
        array(4, SLOTS, dtype="int32"),
        [[array(256)] * POINTERS] * 4,
        array(4, POINTERS, dtype="int32"),
        array(dtype="float32"),
    )
    unflatten = jax.tree_util.Partial(lambda model: model, model)
    program = h100.compiled(steps._track, unflatten, levels, memory, Prompts())
    operands = re.findall(r"constraints=\{(\S+?)\{\S+ (\S+?)\{.*flash_forward", program.as_text())
    keys = SLOTS * PATCHES + 4 * POINTERS
    assert (f"bf16[1,{PATCHES // 2},1,256]", f"bf16[1,{keys},1,256]") in operands
    assert max(math.prod(each.shape) for each in h100.collectives(program)) < keys * 64
    assert h100.temporary_bytes(program) < 2 * keys * PATCHES // 2  # which the scores would take
