"""timm's SigLIP vision towers, which pool with `attn_pool`."""

import math

import numpy as np

from jaxshard.core.fields import Json, check_types
from jaxshard.core.tensors import Tensor, derived
from jaxshard.io.foreign.base import Foreign, Translated, count_numbered, renamed

MARKER = "attn_pool.latent"  # the end of a name that only this layout has
_RULES = {
    r"^patch_embed\.proj": "embeddings.patch_embedding",
    r"^blocks\.": "encoder.layers.",
    r"\.norm(\d)": r".layer_norm\1",
    r"\.attn\.proj": ".self_attn.out_proj",
    r"\.attn\.qkv": ".self_attn.qkv",
    r"^norm\.": "post_layernorm.",
    r"^head\.": "timm_classifier.",  # not SigLIP's `head`, so loading must report it
    r"^attn_pool\.latent": "head.probe",
    r"^attn_pool\.proj": "head.attention.out_proj",
    r"^attn_pool\.norm": "head.layernorm",
    r"^attn_pool\.mlp": "head.mlp",
}
# Shapes show neither the heads nor the GELU, so these go by timm's published architectures.
_HEADS = {768: 12, 1024: 16, 1152: 16, 1536: 16}
_TANH_GELU = {(768, 32), (1152, 16), (1536, 16), (1024, 16, 512)}  # width, patch and image size


def translate(found: Foreign) -> Translated:
    tensors = {renamed(name, _RULES): tensor for name, tensor in found.parts[0].items()}
    tensors["embeddings.position_embedding.weight"] = derived(
        lambda table: table[0], tensors.pop("pos_embed")
    )
    for leaf in ("weight", "bias"):
        parts = (tensors.pop(f"attn_pool.{name}.{leaf}") for name in ("q", "kv"))
        tensors[f"head.attention.in_proj_{leaf}"] = derived(lambda *a: np.concatenate(a), *parts)
    for name in [name for name in tensors if ".self_attn.qkv." in name]:
        fused = tensors.pop(name)
        for number, letter in enumerate("qkv"):
            third = derived(lambda array, number=number: np.split(array, 3)[number], fused)
            tensors[name.replace("qkv", f"{letter}_proj")] = third
    config = found.config_of("siglip_vision_model") or _config(tensors, found)
    return Translated(config, {f"vision_model.{name}": t for name, t in tensors.items()}, {})


def _config(tensors: dict[str, Tensor], found: Foreign) -> dict[str, Json]:
    """Works out the config from the tensors' shapes and timm's own config.json."""
    width, channels, patch, _ = tensors["embeddings.patch_embedding.weight"].shape
    size = math.isqrt(tensors["embeddings.position_embedding.weight"].shape[0]) * patch
    if (heads := found.overrides.get("num_attention_heads", _HEADS.get(width))) is None:
        raise ValueError(
            f"timm's files do not say how many heads a width of {width} has. Pass "
            "--set num_attention_heads=N (in Python, num_attention_heads=N)."
        )
    check_types(found.config, {"pretrained_cfg": dict | None}, "config.json")
    training = found.config.get("pretrained_cfg") or {}
    check_types(training, {"input_size": list[int] | None}, "config.json's pretrained_cfg")
    trained_size = (training.get("input_size") or [0])[-1]
    tanh = {(width, patch), (width, patch, size)} & _TANH_GELU
    return {
        "model_type": "siglip_vision_model",
        "architectures": ["SiglipVisionModel"],
        "hidden_size": width,
        "intermediate_size": tensors["encoder.layers.0.mlp.fc1.weight"].shape[0],
        "num_hidden_layers": count_numbered(tensors, r"encoder\.layers\.(\d+)"),
        "num_attention_heads": heads,
        "num_channels": channels,
        "patch_size": patch,
        "image_size": trained_size if 0 <= trained_size - size < patch else size,
        "hidden_act": "gelu_pytorch_tanh" if tanh else "gelu",
    }
