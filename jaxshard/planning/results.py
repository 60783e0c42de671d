"""What `js.plan` returns."""

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import Any

from jaxshard.core.tables import Table, html_element, table_html, table_text
from jaxshard.core.text import printable
from jaxshard.planning.hardware import DEFAULT_SHARE, GPUS, GPUS_PER_HOST, USABLE_SHARE
from jaxshard.planning.workload import Choice, Workload

_OTHERS_SHOWN = 5
_YES_NO: dict[bool | str | None, str] = {True: "yes", False: "no", None: "?"}
_FIGURES = (
    *("fits", "parameter_bytes", "optimizer_bytes", "activation_bytes", "total_bytes"),
    *("communicated_bytes", "between_hosts_bytes", "bytes_by_collective", "idle_share"),
    *("estimated_seconds", "compute_seconds", "communication_seconds", "error", "code"),
    *("waiting_seconds", "needed_flops", "ceiling", "host_bytes"),
)


@dataclasses.dataclass(frozen=True, repr=False)
class Candidate:
    """A mesh with its options and costs. Bytes are for one device; None means not compiled."""

    workload: Workload
    source: str | None
    has_loss: bool
    choice: Choice
    parameter_bytes: int
    optimizer_bytes: int
    activation_bytes: int | None = None  # with gradients, gathered weights and the batch
    bytes_by_collective: dict[str, int] | None = None
    between_hosts_bytes: int | None = None
    compute_seconds: float | None = None
    communication_seconds: float | None = None
    error: str | None = None  # why it did not compile
    waiting_seconds: float | None = None  # for the communication that no computation hides
    needed_flops: int | None = None  # by `flops_per_step`
    host_bytes: int | None = None  # of pinned host memory, for what is offloaded

    @property
    def mesh(self) -> dict[str, int]:
        return self.choice.mesh

    @property
    def idle_share(self) -> float:
        return self.choice.idle_share

    @property
    def total_bytes(self) -> int | None:
        if self.activation_bytes is None:
            return None
        return self.parameter_bytes + self.optimizer_bytes + self.activation_bytes

    @property
    def fits(self) -> bool | None:
        """Whether it fits. None if the weights and optimizer do, and the rest is unknown."""
        known = self.total_bytes or self.parameter_bytes + self.optimizer_bytes
        if known > USABLE_SHARE * GPUS[self.workload.gpu].memory:
            return False
        return None if self.total_bytes is None else True

    @property
    def communicated_bytes(self) -> int | None:
        sent = self.bytes_by_collective
        return None if sent is None else sum(sent.values())

    @property
    def estimated_seconds(self) -> float | None:
        if self.compute_seconds is None or self.waiting_seconds is None:
            return None
        return self.compute_seconds + self.waiting_seconds

    @property
    def ceiling(self) -> float | None:
        """The utilisation that the step would reach in `estimated_seconds`. A run gets less."""
        if self.needed_flops is None or not self.estimated_seconds:
            return None
        peak = self.workload.devices * GPUS[self.workload.gpu].flops
        return self.needed_flops / self.estimated_seconds / peak

    @property
    def code(self) -> str:
        """The lines that load the model and take its gradients in this layout."""
        work, choice, lines = self.workload, self.choice, []
        if (self.total_bytes or 0) > DEFAULT_SHARE * GPUS[work.gpu].memory:
            share = f'os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "{USABLE_SHARE}"'
            lines.append(f"{share}  # before JAX starts")
        if work.devices > GPUS_PER_HOST:
            lines.append("jax.distributed.initialize()")
        sizes = ", ".join(f"{axis}={size}" for axis, size in choice.mesh.items())
        lines.append(f"mesh = js.make_mesh({sizes})")
        options = f"mesh=mesh, param_dtype={work.param_dtype!r}, dtype='bfloat16'"
        options += f", matmul_dtype={work.matmul_dtype!r}" * bool(work.matmul_dtype)
        options += f", quantize={work.quantize!r}" * bool(work.quantize)
        options += f", remat={choice.remat!r}" * bool(choice.remat)
        options += ", sequence_parallel=True" * choice.sequence_parallel
        options += ", scan_layers=True" * work.scan_layers
        options += f", cls=js.{work.architecture}" * work.class_is_chosen
        if self.source is None and work.quantized_to:  # from_config would hold it unquantized first
            lines.append(f"model = js.from_pretrained(folder, {options})")
        elif self.source is None:
            lines.append(f"model = js.from_config(config, rngs=nnx.Rngs(0), {options})")
        else:
            lines.append(f"model = js.from_pretrained({self.source!r}, {options})")
        if work.lora:
            adapters = f"rank={work.lora}, alpha={2 * work.lora}, rngs=nnx.Rngs(0)"
            lines.append(f"js.add_lora(model, {adapters})")
        if work.offload_optimizer:
            wrt = "nnx.LoRAParam" if work.lora else "nnx.Param"
            lines.append(
                f"optimizer = nnx.Optimizer(model, js.offload(optax.adamw(lr)), wrt={wrt})"
            )
        options = f", microbatches={choice.microbatches}" * (choice.microbatches > 1)
        if choice.fsdp > 1 and choice.microbatches > 1:
            options += f", gather_once={choice.gather_once}"
        options += ", wrt=nnx.LoRAParam" * bool(work.lora)
        options += ", loss_fn=loss_fn" * (not self.has_loss)
        lines.append("# In a step under js.jit:")
        lines.append(f"loss, grads = js.value_and_grad(model, batch{options})")
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        options = ("microbatches", "remat", "sequence_parallel", "gather_once")
        chosen = {"mesh": self.mesh} | {name: getattr(self.choice, name) for name in options}
        return chosen | {name: getattr(self, name) for name in _FIGURES}

    def __repr__(self) -> str:
        return f"{table_text(_table([self]))}\n\n{self.code}"


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """Layouts, best first. Prints as text, and shows as HTML in a notebook."""

    workload: Workload
    parameters: int
    candidates: tuple[Candidate, ...]
    other_meshes: tuple[str, ...]  # sensible, but less promising
    notes: tuple[str, ...]
    has_length: bool = True  # false if the config fixes every input's size

    @property
    def best(self) -> Candidate:
        return self.candidates[0]

    def to_dict(self) -> dict[str, Any]:
        asked = ("architecture", "gpu", "devices", "batch", "length", "lora", "param_dtype")
        return {name: getattr(self.workload, name) for name in asked} | {
            "matmul_dtype": self.workload.matmul_dtype,
            "quantize": self.workload.quantize,
            "scan_layers": self.workload.scan_layers,
            "offload_optimizer": self.workload.offload_optimizer,
            "parameters": self.parameters,
            "candidates": [candidate.to_dict() for candidate in self.candidates],
            "other_meshes": list(self.other_meshes),
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        notes = "\n".join(
            textwrap.fill(line, 100, break_on_hyphens=False, break_long_words=False)
            for note in _notes(self)
            for line in note.splitlines()
        )
        parts = (_title(self), table_text(_table(self.candidates)), notes, _code(self))
        return printable("\n\n".join(filter(None, parts)))

    def _repr_html_(self) -> str:
        notes = "".join(html_element("p", note) for note in _notes(self))
        title, code = html_element("p", _title(self)), html_element("pre", _code(self))
        return title + table_html(_table(self.candidates)) + notes + code


def _table(candidates: Sequence[Candidate]) -> Table:
    """A column for each layout, since there are more figures than layouts."""
    offloads = any(candidate.host_bytes for candidate in candidates)
    columns = [_column(candidate, offloads) for candidate in candidates]
    return [(name, *(column[name] for column in columns)) for name in columns[0]]


def _column(candidate: Candidate, offloads: bool) -> dict[str, str]:
    between_hosts = {"  between hosts": _bytes(candidate.between_hosts_bytes)}
    return {
        "mesh": str(candidate.choice),
        "microbatches": str(candidate.choice.microbatches),
        "remat": _YES_NO.get(candidate.choice.remat, str(candidate.choice.remat)),
        "sequence parallel": _YES_NO[candidate.choice.sequence_parallel],
        "parameters": _bytes(candidate.parameter_bytes),
        "optimizer": _bytes(candidate.optimizer_bytes),
        "activations": _bytes(candidate.activation_bytes),
        "total": _bytes(candidate.total_bytes),
        "fits": _YES_NO[candidate.fits],
        **({"on the host": _bytes(candidate.host_bytes)} if offloads else {}),
        "sent in a step": _bytes(candidate.communicated_bytes),
        **(between_hosts if candidate.workload.devices > GPUS_PER_HOST else {}),
        "pipeline idle": f"{candidate.idle_share:.0%}",
        "step (estimate)": _seconds(candidate.estimated_seconds),
        "  waiting for links": _seconds(candidate.waiting_seconds),
        "utilisation ceiling": "?" if candidate.ceiling is None else f"{candidate.ceiling:.0%}",
    }


def _title(plan: Plan) -> str:
    work = plan.workload
    lora = f", LoRA rank {work.lora}" if work.lora else ""
    lora += f" on {work.quantized_to}" * bool(work.quantized_to)
    length = f", length {work.length}" if plan.has_length else ""
    return (
        f"{work.architecture}, {plan.parameters:,} parameters, on {work.devices} "
        f"{work.gpu.upper()}: batch {work.batch}{length}{lora}"
    )


def _notes(plan: Plan) -> list[str]:
    memory = GPUS[plan.workload.gpu].memory
    notes = [
        f"Bytes are for one device. A layout fits in {_bytes(USABLE_SHARE * memory)}, "
        f"{USABLE_SHARE:.0%} of its memory."
    ]
    if any(candidate.total_bytes for candidate in plan.candidates):
        notes += [
            "Activations include gradients. The step time is a roofline estimate; nothing was run.",
            "Attention is planned as a Pallas kernel. On real GPUs it may run as cuDNN's instead.",
        ]
    if others := plan.other_meshes:
        more = f"; and {len(others) - _OTHERS_SHOWN} more" * (len(others) > _OTHERS_SHOWN)
        notes.append(f"Less promising: {'; '.join(others[:_OTHERS_SHOWN])}{more}.")
    return [*notes, *plan.notes]


def _code(plan: Plan) -> str:
    return "" if plan.best.fits is False else plan.best.code


def _bytes(size: float | None) -> str:
    if size is None:
        return "?"
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:,.1f} {unit}" if size else "0"


def _seconds(seconds: float | None) -> str:
    if seconds is None:
        return "?"
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
