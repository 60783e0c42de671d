"""The commands."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxshard
from jaxshard.text import printable

app = typer.Typer(
    help="Move transformer weights between Hugging Face and JAX, and try a model out.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Source = Annotated[
    str,
    typer.Argument(metavar="SRC", help="A hub id, a Hugging Face folder or a converted folder."),
]
Target = Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write.")]
DType = Annotated[
    str | None, typer.Option(help="float32, bfloat16 or float16. By default the stored type.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Allow OUT to be SRC, or a folder of other files.")
]
MeshText = Annotated[
    str | None,
    typer.Option(
        help="Then load OUT on a mesh like data=2,tensor=2 and show where its weights lie."
    ),
]
Simulate = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Use N simulated CPU devices.")
]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"jaxshard {jaxshard.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"


@app.command()
def convert(
    source: Source,
    target: Target,
    dtype: DType = None,
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit on the hub.")
    ] = None,
    overwrite: Overwrite = False,
    mesh: MeshText = None,
    simulate: Simulate = None,
) -> None:
    """Write a checkpoint as an Orbax folder, with its config and tokenizer."""
    devices = _start(mesh, simulate)
    from jaxshard.weights import save

    save.convert(source, target, dtype=dtype, overwrite=overwrite, revision=revision)
    _report(target, devices)


@app.command()
def export(
    source: Source,
    target: Target,
    dtype: DType = None,
    max_shard_size: Annotated[str, typer.Option(help="The largest safetensors file.")] = "5GB",
    overwrite: Overwrite = False,
    mesh: MeshText = None,
    simulate: Simulate = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder that transformers opens."""
    devices = _start(mesh, simulate)
    from jaxshard.weights import save

    save.export(source, target, dtype=dtype, max_shard_size=max_shard_size, overwrite=overwrite)
    _report(target, devices)


@app.command()
def generate(
    source: Source,
    prompt: Annotated[
        str, typer.Option(help="The text to continue, or with --chat to answer.")
    ] = "",
    image: Annotated[Path | None, typer.Option(help="A picture for BLIP-2 to describe.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Apply the model's chat template.")] = False,
    max_new_tokens: int = 64,
    temperature: Annotated[float | None, typer.Option(help="Sample; 0 is greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from the likeliest k.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from this much probability.")] = None,
    min_p: Annotated[
        float | None, typer.Option(help="Sample above this share of the best.")
    ] = None,
    repetition_penalty: float | None = None,
    num_beams: Annotated[
        int | None, typer.Option(help="Beam search, which prints at the end.")
    ] = None,
    seed: int | None = None,
    dtype: Annotated[
        str | None, typer.Option(help="By default the stored type; float32 on a CPU.")
    ] = None,
    mesh: Annotated[str | None, typer.Option(help="Like data=2,tensor=2.")] = None,
    simulate: Simulate = None,
) -> None:
    """Print a model's continuation of a prompt as it comes."""
    devices = _start(mesh, simulate)
    from jaxshard.cli.streaming import print_continuation

    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    options: dict[str, Any] = sampling | {
        "repetition_penalty": repetition_penalty,
        "num_beams": num_beams,
    }
    if temperature == 0 or (num_beams or 1) > 1:
        options["do_sample"] = False
    elif any(value is not None for value in sampling.values()):
        options["do_sample"] = True
    given = {name: value for name, value in options.items() if value is not None}
    print_continuation(
        source,
        prompt,
        image,
        chat,
        devices,
        dtype,
        max_new_tokens=max_new_tokens,
        seed=seed,
        **given,
    )


def _start(mesh: str | None, simulate: int | None) -> Any:
    import jax

    if simulate is not None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", simulate)
    return None if mesh is None else jaxshard.parse_mesh(mesh)


def _report(target: Path, mesh: Any) -> None:
    print(printable(f"Wrote {target}"))
    if mesh is not None:
        print(jaxshard.summary(jaxshard.from_pretrained(target, mesh=mesh)))


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command. An expected failure is one message and exit status 1."""
    try:
        app(arguments, prog_name="jaxshard")
    except (ValueError, OSError, FloatingPointError) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(1)
