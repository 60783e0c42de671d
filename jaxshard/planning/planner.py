"""`js.plan`, which checks its arguments and leaves all tracing and compiling to child processes.

The CUDA plugin must load before JAX starts, and a compiler's abort must not end the caller.
"""

import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from jax.typing import DTypeLike

from jaxshard.core.annotations import Config
from jaxshard.core.errors import check_count, printable_errors
from jaxshard.core.paths import local_path
from jaxshard.core.worker import run_isolated
from jaxshard.io.formats.json_files import read_json
from jaxshard.io.metadata.config import build_config
from jaxshard.io.sources.source import ADAPTER_CONFIG, Source
from jaxshard.io.text_only import text_config
from jaxshard.layers.precision import float_type
from jaxshard.models.base import PretrainedModel
from jaxshard.models.registry import check_supported, model_class
from jaxshard.planning import depth, hardware, measure, search
from jaxshard.planning.outline import outline
from jaxshard.planning.results import Candidate, Plan
from jaxshard.planning.workload import Choice, MeshSizes, Workload, mesh_sizes

T = TypeVar("T")
DEFAULT_RANK = 16
_EXTRAPOLATED = (
    f"Activations, traffic and times are extrapolated from the first {depth.SHALLOW[0]} and "
    f"{depth.SHALLOW[1]} layers. If a layout barely fits, plan it again with --all-layers "
    "(all_layers=True in Python)."
)


@printable_errors()
def plan(
    source: str | os.PathLike | Config,
    *,
    gpu: str = "h100",
    devices: int | None = None,
    batch: int = 8,
    length: int = 1024,
    mesh: MeshSizes | None = None,
    lora: int | bool | None = None,
    quantize: str | None = None,
    remat: bool | str | None = None,
    microbatches: int | None = None,
    scan_layers: bool = False,
    offload_optimizer: bool = False,
    param_dtype: DTypeLike = "float32",
    matmul_dtype: str | None = None,
    cls: type[PretrainedModel] | str | None = None,
    top: int = 3,
    all_layers: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Plan:
    """Finds meshes to train a model on, by compiling its step with no GPU and no weights.

    The step is `value_and_grad` in bfloat16 and an AdamW update.

    Args:
        source: A hub id, a folder, a config's JSON file, or a transformers config.
        gpu: "a100", "h100", "h200" or "rtx4090".
        devices: By default 8, or the size of `mesh`. More than 8 are hosts of 8.
        batch: The rows in one step, over all devices.
        length: The tokens in a row. An image's size comes from the config.
        mesh: Plans only this one, given like "fsdp=4,tensor=2" or as a mapping.
        lora: Trains adapters of this rank, or 16 for True, on every linear layer.
        quantize: As in `from_pretrained`. It needs `lora`.
        remat: As in `from_pretrained`. By default it is on, or "offload", where memory needs it.
        microbatches: By default the planner chooses for each mesh.
        scan_layers: As in `from_pretrained`. A deep model is then planned sooner.
        offload_optimizer: Keeps AdamW's state in the host's memory, with `js.offload`.
        matmul_dtype: As in `from_pretrained`. The ceiling is still a share of the bfloat16 peak.
        top: How many meshes to compile.
        all_layers: Compiles a model of over 32 layers whole, and extrapolates nothing.
        progress: Called with a line of text before each compilation.
    """
    check_count("top", top)
    if devices is not None:
        check_count("devices", devices)
    sizes = None if mesh is None else mesh_sizes(mesh, devices)
    content, name = _config_of(source)
    content = text_config(content, cls) or content
    chosen = model_class(build_config(content, {}), cls)
    workload = Workload(
        config=content,
        architecture=chosen.__name__,
        module=chosen.__module__,
        gpu=str(gpu).lower(),
        devices=(devices or hardware.GPUS_PER_HOST) if sizes is None else math.prod(sizes.values()),
        batch=batch,
        length=length,
        lora=DEFAULT_RANK if lora is True else None if lora is False else lora,
        quantize=quantize,
        remat=remat,
        microbatches=microbatches,
        scan_layers=scan_layers,
        offload_optimizer=offload_optimizer,
        param_dtype=float_type(param_dtype).name,
        matmul_dtype=matmul_dtype,
        class_is_chosen=cls is not None,
    )
    if hardware.has_cuda_plugin():
        return _plan(workload, name, sizes, top, all_layers, compiles=True, progress=progress)
    # With no compiler nothing can abort, so one child process does it all.
    return _isolated(partial(_plan, workload, name, sizes, top, all_layers, compiles=False))


def _isolated(call: Callable[[], T]) -> T:
    return run_isolated(call, JAX_PLATFORMS="cpu")


def _plan(
    workload: Workload,
    source: str | None,
    sizes: dict[str, int] | None,
    top: int,
    all_layers: bool,
    compiles: bool,
    progress: Callable[[str], None] | None = None,
) -> Plan:
    """Measures the `top` most promising choices, and sorts them by the result."""
    model = _isolated(partial(outline, workload)) if compiles else outline(workload)
    extrapolated: list[Choice] = []

    def candidate(choice: Choice) -> Candidate:
        with_figures = partial(Candidate, workload, source, model.has_loss, choice)
        stored = partial(measure.stored, workload, choice)
        if not compiles:
            return with_figures(**stored())
        if progress is not None:
            progress(f"Compiling {choice}")
        try:
            shortens = not all_layers and depth.is_deep(workload, choice)
            if shortens and (figures := _isolated(partial(depth.extrapolated, workload, choice))):
                extrapolated.append(choice)
                return with_figures(**figures)
            return with_figures(**_isolated(partial(measure.compiled, workload, choice)))
        except (ChildProcessError, ValueError) as error:
            return with_figures(**_isolated(stored), error=str(error))

    choices, leanest = search.ranked(workload, model, sizes)
    found = [candidate(choice) for choice in choices[:top]]
    if all(c.fits is False for c in found) and leanest not in choices[:top]:
        found.append(candidate(leanest))  # the search underestimated the memory
    found.sort(key=_rank)
    shown = {str(c.choice) for c in found}
    others = tuple(str(choice) for choice in choices if str(choice) not in shown)
    notes = _notes(found, compiles) + (_EXTRAPOLATED,) * bool(extrapolated)
    return Plan(workload, model.parameters, tuple(found), others, notes, model.has_length)


def _config_of(source: str | os.PathLike | Config) -> tuple[dict[str, Any], str | None]:
    """The config's content, and the name that `from_pretrained` would take, if it has one."""
    if isinstance(source, str | os.PathLike):
        path = local_path(source)
        names_weights = path.name.endswith(".index.json") or path.name == ADAPTER_CONFIG
        if path.suffix != ".json" or names_weights:
            return Source.find(source).described(), os.fspath(source)
        if not path.is_file():
            raise FileNotFoundError(
                f"There is no file {str(source)!r}. Give a config's JSON file, a model's folder or "
                "a hub id."
            )
        source = read_json(path)
    content = source.to_dict() if hasattr(source, "to_dict") else source
    if not isinstance(content, Mapping):
        raise TypeError(
            f"The source is a {type(source).__name__}. Pass a hub id, a path, or a transformers "
            "config such as model.config."
        )
    check_supported(content.get("model_type"), content.get("architectures"))
    return dict(content), None


def _rank(candidate: Candidate) -> tuple[int, float]:
    """Sorts those that fit by time, then those not compiled, then those too large by size."""
    if candidate.fits is False:
        return 2, candidate.total_bytes or candidate.parameter_bytes + candidate.optimizer_bytes
    return (0, candidate.estimated_seconds or 0) if candidate.fits else (1, 0)


def _notes(found: list[Candidate], compiles: bool) -> tuple[str, ...]:
    notes = [f"{c.choice} did not compile. {c.error}" for c in found if c.error]
    if any("ptxas" in note or "libdevice" in note for note in notes):
        notes.append(hardware.install_advice())
    if not compiles:
        notes.append("Parameter and optimizer bytes are exact; the order is a rough guess.")
        notes.append(hardware.install_advice())
    if not found[0].has_loss:
        notes.append("The model has no loss of its own, so a sum of squares stands in for yours.")
    if all(c.fits is False for c in found):
        notes.append(
            "None fits. Try more devices, fewer or shorter rows, remat, LoRA, quantize or "
            "offload_optimizer."
        )
    return tuple(notes)
