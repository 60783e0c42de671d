"""The subcommands. Each imports what it needs when it runs, so that `--help` is instant."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

import jaxshard
from jaxshard.core.errors import UnknownOptionError
from jaxshard.core.text import printable

if TYPE_CHECKING:
    import jax

# The arguments that several commands share.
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
    typer.Option(help="sam, sam2, timm or megatron. By default it is recognised from the names."),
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

app = typer.Typer(
    help="Move weights between Hugging Face and JAX, try a model, plan a mesh, check a set-up.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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
    context: typer.Context,
    source: Source,
    target: Target,
    dtype: DType = None,
    layout: LayoutName = None,
    settings: Settings = None,
    ignore_tensors: IgnoreTensors = None,
    revision: Revision = None,
    overwrite: Overwrite = False,
    mesh: MeshToShow = None,
    simulate: Simulate = None,
) -> None:
    """Write a checkpoint as an Orbax folder, with its config and tokenizer."""
    from jaxshard.io.convert import convert

    _rewrite(convert, **context.params)


@app.command()
def export(
    context: typer.Context,
    source: Source,
    target: Target,
    dtype: DType = None,
    layout: LayoutName = None,
    settings: Settings = None,
    ignore_tensors: IgnoreTensors = None,
    revision: Revision = None,
    max_shard_size: Annotated[str, typer.Option(help="The largest safetensors file.")] = "5GB",
    fused_experts: Annotated[
        bool,
        typer.Option("--fused-experts", help="Two tensors for all of a layer's experts."),
    ] = False,
    overwrite: Overwrite = False,
    mesh: MeshToShow = None,
    simulate: Simulate = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder that transformers opens."""
    from jaxshard.io.convert import export

    _rewrite(export, **context.params)


@app.command()
def verify(
    source: Source,
    reference: Annotated[
        str | None, typer.Option(help="The checkpoint that PyTorch runs. By default SRC.")
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="In relative norm: 1e-4, or 5e-2 for a 16-bit type.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="The type that jaxshard computes in.")] = "float32",
    ignore_tensors: IgnoreTensors = None,
    mesh: Mesh = None,
    simulate: Simulate = None,
) -> None:
    """Compare a model with PyTorch layer by layer, and name the first layer that differs."""
    device_mesh = _start_devices(mesh, simulate)
    from jaxshard.io.verify import verify
    from jaxshard.layers.precision import float_type

    if tolerance is None:
        tolerance = 5e-2 if float_type(dtype).itemsize == 2 else 1e-4
    differences = verify(source, reference, device_mesh, dtype, ignore_tensors or ())
    for place, error in differences:
        print(f"{place:<48}{error:8.1e}{'' if error <= tolerance else '  differs'}")
    if wrong := [place for place, error in differences if not error <= tolerance]:
        raise ValueError(f"The first to differ by more than {tolerance:g} is {wrong[0]}.")
    print(f"All agree with PyTorch within {tolerance:g}.")


@app.command()
def generate(
    source: Source,
    prompt: Annotated[
        str, typer.Option(help="The text to continue, or with --chat to answer.")
    ] = "",
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="JSONL, each line with a prompt of text or of messages."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For --prompts. By default, it prints.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Generate only what --output lacks.")
    ] = False,
    image: Annotated[Path | None, typer.Option(help="An image for the model to look at.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Apply the model's chat template.")] = False,
    max_new_tokens: Annotated[int, typer.Option(help="The most tokens to add.")] = 64,
    temperature: Annotated[float | None, typer.Option(help="Sample; 0 is greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from the likeliest k.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from this much probability.")] = None,
    min_p: Annotated[
        float | None, typer.Option(help="Sample above this share of the best.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(help="Above 1, discourages tokens already seen.")
    ] = None,
    num_beams: Annotated[
        int | None, typer.Option(help="Beam search, which prints at the end.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="By default the stored type; float32 on a CPU.")
    ] = None,
    quantize: Quantize = None,
    ignore_tensors: IgnoreTensors = None,
    mesh: Mesh = None,
    simulate: Simulate = None,
) -> None:
    """Print a model's continuation of a prompt as it comes, or continue a file of prompts."""
    if prompts and (prompt or image or (num_beams or 1) > 1):
        raise ValueError("--prompts takes no --prompt, --image or --num-beams. Leave those out.")
    if (output and not prompts) or (resume and not output):
        raise ValueError("--output goes with --prompts, and --resume with both.")
    device_mesh = _start_devices(mesh, simulate)
    from jaxshard.tools.cli.generate import load_for_prompt, print_continuation
    from jaxshard.tools.cli.prompts_file import complete_file

    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    if temperature == 0 or (num_beams or 1) > 1:
        options["do_sample"] = False
    elif any(value is not None for value in options.values()):
        options["do_sample"] = True
    options |= {"repetition_penalty": repetition_penalty, "num_beams": num_beams}
    options = {name: value for name, value in options.items() if value is not None}
    loading: dict[str, Any] = {"mesh": device_mesh, "quantize": quantize}
    loading["ignore_tensors"] = ignore_tensors or ()
    options["max_new_tokens"] = max_new_tokens
    if prompts:
        loading["dtype"] = dtype
        complete_file(source, prompts, output, resume, chat, seed, loading, options)
        return
    model, tokenizer, inputs = load_for_prompt(source, prompt, image, chat, dtype, **loading)
    print_continuation(model, tokenizer, inputs, bool(prompt) and not chat, seed, **options)


@app.command()
def track(
    video: Annotated[str, typer.Argument(help="A video file, or a folder of its frames.")],
    out: Annotated[str, typer.Argument(help="A folder for the masks, or a video like out.mp4.")],
    point: Annotated[
        list[str] | None,
        typer.Option(metavar="[ID[@FRAME]:]X,Y", help="A click on an object. Repeatable."),
    ] = None,
    background: Annotated[
        list[str] | None, typer.Option(metavar="ID[@FRAME]:X,Y", help="A click beside one.")
    ] = None,
    box: Annotated[
        list[str] | None,
        typer.Option(metavar="[ID[@FRAME]:]L,T,R,B", help="Left, top, right and bottom."),
    ] = None,
    mask: Annotated[
        list[str] | None,
        typer.Option(metavar="[ID[@FRAME]:]FILE", help="An image that is black but for one."),
    ] = None,
    model: Annotated[str, typer.Option(help="A SAM 2 checkpoint.")] = "facebook/sam2.1-hiera-tiny",
    image_size: Annotated[int | None, typer.Option(help="The model's; 512 is quicker.")] = None,
    dtype: Annotated[str, typer.Option(help="Mixed is bfloat16 on an accelerator.")] = "mixed",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier OUT.")] = False,
    mesh: Mesh = None,
    simulate: Simulate = None,
) -> None:
    """Follow objects through a video. A prompt with no ID is an object by itself, in frame 0."""
    loading = {"mesh": _start_devices(mesh, simulate), "dtype": dtype}
    from jaxshard.tools.cli.track import parse_prompts, track

    prompts = parse_prompts({"point": point, "background": background, "box": box, "mask": mask})
    size = {} if image_size is None else {"image_size": image_size}
    track(video, out, model, prompts, overwrite, **loading, **size)


class _PlanCommand(TyperCommand):
    """Reads a bare `--lora` as `--lora=16`, since a Typer option's value cannot be optional."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        filled = [
            "--lora=16" if word == "--lora" and not after.removeprefix("-").isdecimal() else word
            for word, after in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, filled)


@app.command(cls=_PlanCommand)
def plan(
    context: typer.Context,
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A hub id, a model's folder or its config file.")
    ],
    gpu: Annotated[str, typer.Option(help="a100, h100, h200 or rtx4090.")] = "h100",
    devices: Annotated[int | None, typer.Option(help="By default 8, or the mesh's size.")] = None,
    batch: Annotated[int, typer.Option(help="Rows in a step, over all devices.")] = 8,
    length: Annotated[int, typer.Option(help="Tokens in a row.")] = 1024,
    mesh: Annotated[str | None, typer.Option(help="Only this one, like fsdp=4,tensor=2.")] = None,
    lora: Annotated[
        int | None, typer.Option(metavar="[RANK]", help="Train adapters, by default of rank 16.")
    ] = None,
    quantize: Quantize = None,
    remat: Annotated[
        bool | None, typer.Option(help="Recompute each block. By default where memory needs it.")
    ] = None,
    microbatches: Annotated[int | None, typer.Option(help="By default chosen by mesh.")] = None,
    scan_layers: Annotated[
        bool,
        typer.Option("--scan-layers", help="Scan the layers: a quicker compile, a slower step."),
    ] = False,
    offload_optimizer: Annotated[
        bool, typer.Option("--offload-optimizer", help="Keep AdamW's state in the host's memory.")
    ] = False,
    param_dtype: Annotated[str, typer.Option(help="The type that holds the weights.")] = "float32",
    matmul_dtype: Annotated[
        str | None, typer.Option(help="float8 runs the layers' products in 8 bits.")
    ] = None,
    top: Annotated[int, typer.Option(help="How many meshes to compile.")] = 3,
    all_layers: Annotated[
        bool, typer.Option("--all-layers", help="Compile a deep model whole, which is slow.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find meshes to train a model on, from its config alone and with no GPU."""
    options = {name: value for name, value in context.params.items() if name != "as_json"}
    progress = partial(print, file=sys.stderr) if sys.stderr.isatty() else None
    found = jaxshard.plan(**options, progress=progress)
    print(json.dumps(found.to_dict(), indent=2) if as_json else found)


@app.command()
def doctor(
    time_limit: Annotated[
        float, typer.Option(min=1, metavar="SECONDS", help="For each check, compiling included.")
    ] = 120,
) -> None:
    """Show versions, devices and set-up mistakes, and check each kernel."""
    from jaxshard.tools.doctor.checkup import print_checkup

    if problems := print_checkup(time_limit):
        raise ValueError(f"Found {problems} problem{'s' * (problems > 1)}; see above.")
    print("No problems found.")


def _rewrite(
    rewrite: Callable[..., None],
    source: str,
    target: str,
    settings: Sequence[str] | None,
    ignore_tensors: Sequence[str] | None,
    mesh: str | None,
    simulate: int | None,
    **options: Any,
) -> None:
    """Runs `convert` or `export` with the command's arguments."""
    device_mesh, overrides = _start_devices(mesh, simulate), _parse_overrides(settings)
    rewrite(source, target, overrides=overrides, ignore_tensors=ignore_tensors or (), **options)
    print(printable(f"Wrote {target}"))
    if device_mesh is not None:
        print(jaxshard.summary(jaxshard.from_pretrained(target, mesh=device_mesh)))


def _start_devices(mesh: str | None, simulate: int | None) -> "jax.sharding.Mesh | None":
    """Sets JAX up for a command, and returns the mesh of `--mesh`."""
    import jax

    from jaxshard.core.compilation_cache import enable_compilation_cache

    enable_compilation_cache()
    if simulate is not None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", simulate)
    return None if mesh is None else jaxshard.parse_mesh(mesh)


def _parse_overrides(settings: Sequence[str] | None) -> dict[str, Any]:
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


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command. An expected failure is one message and exit status 1."""
    try:
        app(arguments, prog_name="jaxshard")
    except (ValueError, OSError, FloatingPointError, ImportError, UnknownOptionError) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(1)
