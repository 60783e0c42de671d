"""The public names, arguments and flags. `python -m tests.support.surface` prints them."""

import importlib
import inspect

import typer

import jaxshard as js
from jaxshard.cli.app import app

MODULES = (
    "",
    ".layers",
    ".drawing",
    ".models.sam",
    ".models.siglip",
    ".models.gpt",
    ".models.qwen2",
)
# What the manual's examples import, or call on an object.
IMPORTED = ("decoder_heads.CausalLM", "naming.nested", "naming.label_weights", "naming.InputsFirst")
METHODS = (
    *("__call__", "run", "of", "init_cache", "reconfigure", "get_stack", "encode", "attend"),
    *("get_input_embeddings", "get_output_embeddings", "get_image_embeddings"),
    *("get_image_features", "get_text_features", "get_qformer_features"),
    *("parameter", "read", "options", "constrain", "build", "select_rows"),
    *("save", "restore", "wait", "close", "set_image", "predict", "automatic_masks"),
)


def arguments(name, function):
    """An argument that may be given by position has its place; one that may be left out, `=`."""
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self" and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            where = "" if each.kind is each.KEYWORD_ONLY else f"{place}:"
            yield f"{name} {where}{each.name}{'=' * (each.default is not each.empty)}"


def surface():
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"jaxshard{suffix}")
        names = getattr(module, "__all__", ("masks", "schedule", "shards"))
        found |= {f"js{suffix}.{name}": getattr(module, name) for name in names}
    for module, name in (path.split(".") for path in IMPORTED):
        found[f"js.models.{module}.{name}"] = getattr(getattr(js.models, module), name)
    for name, value in found.items():
        if inspect.isclass(value):
            yield name
            for method in ("__init__", *METHODS):
                if inspect.isroutine(own := getattr(value, method, None)) and "jaxshard" in str(
                    getattr(own, "__module__", "")
                ):
                    yield from arguments(f"{name}.{method}", own)
            yield from (f"{name}.{field}" for field in getattr(value, "_fields", ()))
        else:
            yield from arguments(name, value) if callable(value) else [name]
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            flags = (flag for flag in (*option.opts, *option.secondary_opts) if flag[0] == "-")
            yield from (f"jaxshard_{name} {flag}=" for flag in flags)


def by_name(lines):
    grouped = {}
    for name, *rest in map(str.split, lines):
        grouped.setdefault(name, []).extend(rest)
    return grouped


if __name__ == "__main__":
    for name, rest in by_name(surface()).items():
        print(name, *rest)
