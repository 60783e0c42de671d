"""What the planner found, as objects, as plain data and as code to paste."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxshard.planning.hardware import DEFAULT_SHARE, GPUS, HOST, USABLE_SHARE
from jaxshard.planning.report import Report, shown_bytes, shown_seconds, table_text
from jaxshard.planning.workload import Choice, Workload

_OTHERS_SHOWN = 5
_FITS = {True: "yes", False: "no", None: "?"}
_FIGURES = (
    *("fits", "parameter_bytes", "optimizer_bytes", "activation_bytes", "total_bytes"),
    *("communicated_bytes", "between_hosts_bytes", "bytes_by_collective", "idle_share"),
    *("estimated_seconds", "compute_seconds", "communication_seconds", "error", "code"),
    *("waiting_seconds", "needed_flops", "ceiling"),
)


@dataclasses.dataclass(frozen=True, repr=False)
class Candidate:
    """One layout. Bytes are for one device, and a figure is None if it was not compiled."""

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
        """None if the weights and the optimizer fit, and the rest is not known."""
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
        if work.devices > HOST:
            lines.append("jax.distributed.initialize()")
        sizes = ", ".join(f"{axis}={size}" for axis, size in choice.mesh.items())
        lines.append(f"mesh = js.make_mesh({sizes})")
        options = f"mesh=mesh, param_dtype={work.param_dtype!r}, dtype='bfloat16'"
        options += f", quantize={work.quantize!r}" * bool(work.quantize)
        options += f", remat={choice.remat!r}" * bool(choice.remat)
        options += ", sequence_parallel=True" * choice.sequence_parallel
        options += ", scan_layers=True" * work.scan_layers
        options += f", cls=js.{work.architecture}" * work.class_is_chosen
        if self.source is None and work.quantize:  # from_config would hold it unquantised first
            lines.append(f"model = js.from_pretrained(folder, {options})")
        elif self.source is None:
            lines.append(f"model = js.from_config(config, rngs=nnx.Rngs(0), {options})")
        else:
            lines.append(f"model = js.from_pretrained({self.source!r}, {options})")
        if work.lora:
            adapters = f"rank={work.lora}, alpha={2 * work.lora}, rngs=nnx.Rngs(0)"
            lines.append(f"js.add_lora(model, {adapters})")
        options = f", microbatches={choice.microbatches}" * (choice.microbatches > 1)
        options += f", gather_once={choice.gather_once}" * (
            min(choice.fsdp, choice.microbatches) > 1
        )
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
            "quantize": self.workload.quantize,
            "scan_layers": self.workload.scan_layers,
            "parameters": self.parameters,
            "candidates": [candidate.to_dict() for candidate in self.candidates],
            "other_meshes": list(self.other_meshes),
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        return _report(self).as_text()

    def _repr_html_(self) -> str:
        return _report(self).as_html()


def _table(candidates: Sequence[Candidate]) -> list[tuple[str, ...]]:
    """A column for each layout, since there are more figures than layouts."""
    columns = [_column(candidate) for candidate in candidates]
    return [(name, *(column[name] for column in columns)) for name in columns[0]]


def _column(of: Candidate) -> dict[str, str]:
    far = (
        {"  between hosts": shown_bytes(of.between_hosts_bytes)}
        if of.workload.devices > HOST
        else {}
    )
    return {
        "mesh": str(of.choice),
        "microbatches": str(of.choice.microbatches),
        "remat": _FITS.get(of.choice.remat, str(of.choice.remat)),  # type: ignore[arg-type]
        "sequence parallel": _FITS[of.choice.sequence_parallel],
        "parameters": shown_bytes(of.parameter_bytes),
        "optimizer": shown_bytes(of.optimizer_bytes),
        "activations": shown_bytes(of.activation_bytes),
        "total": shown_bytes(of.total_bytes),
        "fits": _FITS[of.fits],
        "sent in a step": shown_bytes(of.communicated_bytes),
        **far,
        "pipeline idle": f"{of.idle_share:.0%}",
        "step (estimate)": shown_seconds(of.estimated_seconds),
        "  waiting for links": shown_seconds(of.waiting_seconds),
        "utilisation ceiling": "?" if of.ceiling is None else f"{of.ceiling:.0%}",
    }


def _title(plan: Plan) -> str:
    work = plan.workload
    lora = f", LoRA rank {work.lora}" if work.lora else ""
    lora += f" on {work.quantize}" * bool(work.quantize)
    length = f", length {work.length}" if plan.has_length else ""
    return (
        f"{work.architecture}, {plan.parameters:,} parameters, on {work.devices} "
        f"{work.gpu.upper()}: batch {work.batch}{length}{lora}"
    )


def _notes(plan: Plan) -> list[str]:
    memory = GPUS[plan.workload.gpu].memory
    notes = [
        f"Bytes are for one device. A layout fits in {shown_bytes(USABLE_SHARE * memory)}, "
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


def _report(plan: Plan) -> Report:
    code = "" if plan.best.fits is False else plan.best.code
    return Report(_title(plan), _table(plan.candidates), _notes(plan), code)
