"""GPT as Megatron-LM and ColossalAI save it: a file for each tensor rank, in GPT-2's shape."""

import functools
import re
from pathlib import Path

import numpy as np

from jaxshard.core.fields import Json, check_types
from jaxshard.core.tensors import Tensor, derived
from jaxshard.io.foreign.base import Foreign, Translated, count_numbered, renamed
from jaxshard.io.formats import pytorch, weight_files

MARKER = "query_key_value.weight"  # the end of a name that only this layout has
_RANK = re.compile(r"(?:rank|(?<![a-z])tp)[_-]?(\d+)(?:_(\d+))?")
_RULES = {
    r"^.*word_embeddings\.weight": "wte.weight",
    r"^.*position_embeddings\.weight": "wpe.weight",
    r"^.*(?:layers|blocks)\.(\d+)\.": r"h.\1.",
    r"\.(?:input_layernorm|input_norm|norm1)\.": ".ln_1.",
    r"\.(?:post_attention_layernorm|post_attention_norm|norm2)\.": ".ln_2.",
    r"\.(?:self_attention|attention)\.": ".attn.",
    r"\.query_key_value\.": ".c_attn.",
    r"\.(?:dense_h_to_4h|dense_1|linear_1)\.": ".c_fc.",
    r"\.attn\.dense\.": ".attn.c_proj.",
    r"\.(?:dense_4h_to_h|dense_2|linear_2)\.": ".c_proj.",
    r"^(?:.*\.final_layernorm|.*\.final_norm|final_layernorm|norm)\.": "ln_f.",
    r"^(?:.*output_layer|head|head\.dense)\.weight": "lm_head.weight",
}
_BUFFERS = ("._extra_state", ".attn.bias", ".attn.masked_bias")
# Training arguments that make a model something other than GPT-2.
_VARIANTS = (
    *("apply_residual_connection_post_layernorm", "apply_layernorm_1p"),
    *("swiglu", "squared_relu", "group_query_attention", "use_rotary_position_embeddings"),
)
_SIZE_TYPES = dict.fromkeys(("n_head", "num_attention_heads", "vocab_size"), int | None)
_ARGUMENT_TYPES = {
    **dict.fromkeys((*_VARIANTS, "bias_gelu_fusion", "openai_gelu"), bool | int | None),
    **dict.fromkeys(("layernorm_epsilon", "norm_epsilon"), float | None),
    "num_attention_heads": int | None,
}


def rank_files(folder: Path) -> list[Path]:
    """A folder's files by tensor rank. There are none if it has a standard weight file."""
    if not folder.is_dir() or any((folder / name).exists() for name in weight_files.STANDARD):
        return []
    if (tracker := folder / "latest_checkpointed_iteration.txt").is_file():
        latest = tracker.read_text().strip()
        folder /= f"iter_{int(latest):07}" if latest.isdecimal() else "release"
    paths = sorted([*folder.glob("*"), *folder.glob("mp_rank_*/model*")])
    paths = [p for p in paths if p.suffix in weight_files.SUFFIXES and "optim_states" not in p.name]
    ranked = [(match, p) for p in paths if (match := _RANK.search(str(p.relative_to(folder))))]
    if not ranked or not any(".query_key_value." in n for n in weight_files.read(ranked[0][1])):
        return []
    by_rank: dict[int, Path] = {}
    for match, path in ranked:
        if int(match[1]) in by_rank or int(match[2] or 0):
            raise ValueError(
                f"{folder} has several files for tensor rank {int(match[1])}, as a pipeline "
                "leaves. Keep one file a rank; merge stages with the program that wrote them."
            )
        by_rank[int(match[1])] = path
    if missing := set(range(len(by_rank))) - by_rank.keys():
        raise FileNotFoundError(f"{folder} has no file for rank {min(missing)}. Copy every rank's.")
    return [by_rank[rank] for rank in sorted(by_rank)]


def translate(found: Foreign) -> Translated:
    ranks = [{renamed(name, _RULES): t for name, t in part.items()} for part in found.parts]
    ranks = [{n: t for n, t in rank.items() if not n.endswith(_BUFFERS)} for rank in ranks]
    if any(rank.keys() != ranks[0].keys() for rank in ranks):
        raise ValueError("The ranks' files hold different tensors. Use those of one checkpoint.")
    check_types(found.config_of("gpt2"), _SIZE_TYPES, "config.json")
    check_types(found.overrides, _SIZE_TYPES, "The call")
    config = _training_settings(found.files) | found.config_of("gpt2")
    rows, width = ranks[0]["h.0.attn.c_attn.weight"].shape
    if rows * len(ranks) != 3 * width:
        raise ValueError(
            f"query_key_value has {rows} of its {3 * width} rows in each file, so it takes "
            f"{3 * width / rows:g} ranks, but there are {len(ranks)}. Give the folder with all."
        )
    heads = found.overrides.get("n_head", found.overrides.get("num_attention_heads"))
    heads = heads or config.get("n_head")
    if not isinstance(heads, int) or heads < 1 or width % heads or heads % len(ranks):
        raise ValueError(
            f"The files do not say how many heads there are, or n_head={heads} does not fit a "
            f"width of {width} on {len(ranks)} ranks. Pass --set n_head=N (in Python, n_head=N)."
        )
    tensors = {
        name: _merge_ranks(name, [rank[name] for rank in ranks], width, heads) for name in ranks[0]
    }
    size = found.overrides.get("vocab_size") or config.get("vocab_size")
    for name in tensors.keys() & {"wte.weight", "lm_head.weight"}:  # padded to divide among ranks
        tensors[name] = derived(lambda table: table[:size], tensors[name])
    head = tensors.get("lm_head.weight")
    sizes: dict[str, Json] = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": tensors["wte.weight"].shape[0],
        "n_positions": tensors["wpe.weight"].shape[0],
        "n_embd": width,
        "n_head": heads,
        "n_inner": tensors["h.0.mlp.c_fc.weight"].shape[1],
        "n_layer": count_numbered(tensors, r"h\.(\d+)"),
        "activation_function": "gelu",
        "tie_word_embeddings": not head
        or np.array_equal(head.read(), tensors["wte.weight"].read()),
    }
    tensors = {"transformer." * (name != "lm_head.weight") + name: t for name, t in tensors.items()}
    return Translated(sizes | config, tensors, {})


def _merge_ranks(name: str, parts: list[Tensor], width: int, heads: int) -> Tensor:
    """One tensor from the ranks' parts. GPT-2 stores its matrices `[inputs, outputs]`."""

    def joined(axis: int) -> Tensor:
        return derived(lambda *arrays: np.concatenate(arrays, axis), *parts)

    if ".c_attn." in name:
        return derived(functools.partial(_queries_first, heads=heads), joined(0))
    if ".c_fc." in name or name.endswith(".c_proj.weight"):
        return derived(np.transpose, joined(0 if ".c_fc." in name else 1))
    is_table = name in ("wte.weight", "wpe.weight", "lm_head.weight")
    if is_table and parts[0].shape[1] != width:
        return joined(1)
    if all(np.array_equal(parts[0].read(), part.read()) for part in parts[1:]):
        return parts[0]
    if is_table:
        return joined(0)
    raise ValueError(
        f"{name!r} should be the same on every rank, but differs. Use the files of one checkpoint."
    )


def _queries_first(rows: np.ndarray, heads: int) -> np.ndarray:
    """From q, k and v head by head, to all of q, then k, then v."""
    by_head = rows.reshape(heads, 3, len(rows) // heads // 3, *rows.shape[1:])
    return by_head.swapaxes(0, 1).reshape(rows.shape).T


def _training_settings(files: list[Path]) -> dict[str, Json]:
    """The config fields among the arguments that Megatron saves."""
    if not files or files[0].suffix not in pytorch.SUFFIXES:
        return {}
    content = pytorch.unpickle(files[0])
    check_types(content, {"checkpoint_version": int | float}, files[0])
    # Megatron's oldest files have no version. Nor have ColossalAI's, which have no language_model.
    is_oldest = "iteration" in content and "language_model" in content.get("model", ())
    if (version := content.get("checkpoint_version", 0 if is_oldest else 3)) < 2:
        raise ValueError(
            f"checkpoint_version {version} orders query_key_value differently. Load and save it "
            "once with a newer Megatron."
        )
    args = content.get("args") or {}
    args = args if isinstance(args, dict) else getattr(args, "__dict__", args)
    check_types({"args": args}, {"args": dict}, files[0])
    check_types(args, _ARGUMENT_TYPES, files[0])
    if variant := [name for name in _VARIANTS if args.get(name)]:
        raise ValueError(f"This model was trained with {variant[0]}, so it is no GPT-2.")
    tanh = args.get("bias_gelu_fusion") or args.get("openai_gelu")
    fields = {
        "n_head": args.get("num_attention_heads"),
        "layer_norm_epsilon": args.get("layernorm_epsilon", args.get("norm_epsilon")),
        "activation_function": "gelu_new" if tanh else None,
    }
    return {name: value for name, value in fields.items() if value is not None}
