"""The arguments that several commands share."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxshard

if TYPE_CHECKING:
    import jax

Source = Annotated[
    str,
    typer.Argument(metavar="SRC", help="A hub id, a model's folder or its weight file."),
]
Target = Annotated[str, typer.Argument(metavar="OUT", help="The folder to write.")]
DType = Annotated[
    str | None, typer.Option(help="float32, bfloat16 or float16. By default the stored type.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Allow OUT to be SRC, or a folder of other files.")
]
LayoutName = Annotated[
    str | None,
    typer.Option(help="sam, timm or megatron. By default it is recognised from the names."),
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=VALUE", help="Set a config field, as in n_head=16."),
]
IgnoreTensors = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Leave out stored tensors, like 'v_head.*'. Repeatable."),
]
Quantize = Annotated[
    str | None, typer.Option(help="int8 or nf4: quantize and freeze the layers' linear weights.")
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
Mesh = Annotated[str | None, typer.Option(help="Like data=2,tensor=2.")]
MeshToShow = Annotated[
    str | None,
    typer.Option(
        help="Then load OUT on a mesh like data=2,tensor=2 and show where its weights lie."
    ),
]
Simulate = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Use N simulated CPU devices.")
]


def start_devices(mesh: str | None, simulate: int | None) -> "jax.sharding.Mesh | None":
    """Sets JAX up for a command, and returns the mesh of `--mesh`."""
    import jax

    from jaxshard.core.compilation_cache import enable_compilation_cache

    enable_compilation_cache()
    if simulate is not None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", simulate)
    return None if mesh is None else jaxshard.parse_mesh(mesh)


def overrides_from(settings: list[str] | None) -> dict[str, Any]:
    """Parses `--set`. A value is JSON or else text, and a dotted name is a nested field."""
    overrides: dict[str, Any] = {}
    for setting in settings or ():
        path, equals, text = setting.partition("=")
        if not (path and equals):
            raise ValueError(f"Cannot read --set {setting!r}. Write it like n_head=16.")
        *parts, field = path.strip().split(".")
        part = overrides
        for name in parts:
            part = part.setdefault(name, {})
        try:
            part[field] = json.loads({"True": "true", "False": "false"}.get(text, text))
        except ValueError:
            part[field] = text
    return overrides
