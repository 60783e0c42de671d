"""Showing a plan as text and as HTML."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxshard.core.tables import Table, html_element, table_html, table_text
from jaxshard.core.text import printable
from jaxshard.planning.hardware import GPUS, HOST, USABLE_SHARE

if TYPE_CHECKING:
    from jaxshard.planning.results import Candidate, Plan

_OTHERS_SHOWN = 5
_YES_NO: dict[bool | str | None, str] = {True: "yes", False: "no", None: "?"}


def as_text(plan: "Plan") -> str:
    notes = "\n".join(
        textwrap.fill(line, 100, break_on_hyphens=False, break_long_words=False)
        for note in _notes(plan)
        for line in note.splitlines()
    )
    parts = (_title(plan), table_text(table(plan.candidates)), notes, _code(plan))
    return printable("\n\n".join(filter(None, parts)))


def as_html(plan: "Plan") -> str:
    notes = "".join(html_element("p", note) for note in _notes(plan))
    title, code = html_element("p", _title(plan)), html_element("pre", _code(plan))
    return title + table_html(table(plan.candidates)) + notes + code


def table(candidates: Sequence["Candidate"]) -> Table:
    """A column for each layout, since there are more figures than layouts."""
    columns = [_column(candidate) for candidate in candidates]
    return [(name, *(column[name] for column in columns)) for name in columns[0]]


def _column(candidate: "Candidate") -> dict[str, str]:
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
        "sent in a step": _bytes(candidate.communicated_bytes),
        **(between_hosts if candidate.workload.devices > HOST else {}),
        "pipeline idle": f"{candidate.idle_share:.0%}",
        "step (estimate)": _seconds(candidate.estimated_seconds),
        "  waiting for links": _seconds(candidate.waiting_seconds),
        "utilisation ceiling": "?" if candidate.ceiling is None else f"{candidate.ceiling:.0%}",
    }


def _title(plan: "Plan") -> str:
    work = plan.workload
    lora = f", LoRA rank {work.lora}" if work.lora else ""
    lora += f" on {work.quantize}" * bool(work.quantize)
    length = f", length {work.length}" if plan.has_length else ""
    return (
        f"{work.architecture}, {plan.parameters:,} parameters, on {work.devices} "
        f"{work.gpu.upper()}: batch {work.batch}{length}{lora}"
    )


def _notes(plan: "Plan") -> list[str]:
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


def _code(plan: "Plan") -> str:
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
