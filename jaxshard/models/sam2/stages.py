"""From SAM 2's vision config to the shapes of Hiera's blocks, refusing what cannot be built."""

import math
from typing import NamedTuple

from jaxshard.core.annotations import Config
from jaxshard.core.images.pixels import pair
from jaxshard.models.config_checks import refuse_is_causal

_BY_STAGE = ("embed_dim_per_stage", "num_attention_heads_per_stage", "window_size_per_stage")
_MAX_BLOCKS = 2**12


class BlockShape(NamedTuple):
    """The sizes of one `HieraBlock`."""

    inputs: int
    outputs: int
    heads: int
    window_size: int  # 0 attends globally
    stride: int  # divides the rows and the columns


def require(holds: bool, config: Config, name: str, wanted: str) -> None:
    """Unless `holds`, refuses the config's field `name`, and says that it must be `wanted`."""
    if not holds:
        raise ValueError(
            f"{type(config).__name__} has {name} = {getattr(config, name)!r}, which must be "
            f"{wanted}. Correct it."
        )


def stage_shapes(config: Config) -> list[list[BlockShape]]:
    """The blocks of each stage. Its first has the previous stage's input width and window."""
    hiera = config.backbone_config
    _check_backbone(hiera)
    widths, heads, windows = (getattr(hiera, name) for name in _BY_STAGE)
    stages: list[list[BlockShape]] = []
    for stage, depth in enumerate(hiera.blocks_per_stage):
        first, blocks = sum(map(len, stages)), []
        for number in range(first, first + depth):
            before = stage - (stage > 0 and number == first)
            window = 0 if number in hiera.global_attention_blocks else windows[before]
            pools = before < stage <= hiera.num_query_pool_stages
            stride = pair(hiera.query_stride)[0] if pools else 1
            blocks.append(BlockShape(widths[before], widths[stage], heads[stage], window, stride))
            if pools:
                _check_pooling(hiera, number, blocks[-1])
        stages.append(blocks)
    _check_neck(config, stages)
    return stages


def reductions(stages: list[list[BlockShape]]) -> list[int]:
    """How many times coarser than the patches each stage's grid is."""
    strides = [stage[0].stride for stage in stages]
    return [math.prod(strides[: end + 1]) for end in range(len(stages))]


def _check_backbone(hiera: Config) -> None:
    require(hiera.model_type == "sam2_hiera_det_model", hiera, "model_type", "Hiera's")
    refuse_is_causal(hiera, True)
    depths = hiera.blocks_per_stage
    is_sane = bool(depths) and min(depths) > 0 and sum(depths) <= _MAX_BLOCKS
    require(is_sane, hiera, "blocks_per_stage", f"from 1 each, and {_MAX_BLOCKS} at most in all")
    for name in _BY_STAGE:
        is_complete = len(getattr(hiera, name)) == len(depths)
        require(is_complete, hiera, name, "as long as blocks_per_stage")
    widths, heads, windows = (getattr(hiera, name) for name in _BY_STAGE)
    divide = all(n > 0 and width % n == 0 for width, n in zip(widths, heads, strict=True))
    require(divide, hiera, _BY_STAGE[1], f"divisors of the widths {widths}")
    require(windows[0] > 0 and min(windows) >= 0, hiera, _BY_STAGE[2], "positive")
    require(hiera.hidden_size == widths[0], hiera, "hidden_size", "the first stage's width")
    for name, least in (("patch_kernel_size", 1), ("patch_stride", 1), ("patch_padding", 0)):
        require(min(pair(getattr(hiera, name))) >= least, hiera, name, f"{least} or more")


def _check_pooling(hiera: Config, number: int, block: BlockShape) -> None:
    down, across = pair(hiera.query_stride)
    require(down == across > 0, hiera, "query_stride", "positive, and the same both ways")
    pools = f"since block {number} pools its queries"
    is_global = number in hiera.global_attention_blocks
    require(not is_global, hiera, "global_attention_blocks", f"without {number}, {pools}")
    whole = block.window_size > 0 and block.window_size % block.stride == 0
    require(whole, hiera, _BY_STAGE[2], f"multiples of the query_stride, {pools}")
    require(block.inputs != block.outputs, hiera, _BY_STAGE[0], f"unlike each other, {pools}")


def _check_neck(config: Config, stages: list[list[BlockShape]]) -> None:
    widths = [stage[0].outputs for stage in reversed(stages)]
    agrees = list(config.backbone_channel_list) == widths
    require(agrees, config, "backbone_channel_list", str(widths))
    require(config.fpn_stride == 1, config, "fpn_stride", "1")
    keeps_size = 2 * config.fpn_padding + 1 == config.fpn_kernel_size
    require(keeps_size, config, "fpn_padding", "(fpn_kernel_size - 1) / 2")
    require(config.fpn_hidden_size % 4 == 0, config, "fpn_hidden_size", "a multiple of 4")
    require(config.num_feature_levels > 0, config, "num_feature_levels", "1 or more")
    fed = (level for level in range(len(stages) - 1) if level in config.fpn_top_down_levels)
    doubles = all(stages[level + 1][0].stride == 2 for level in fed)
    require(doubles, config, "fpn_top_down_levels", "levels that are twice as fine as the next")
