"""Showing a plan as text and as HTML."""

import html
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxshard.planning.hardware import GPUS, HOST, USABLE_SHARE
from jaxshard.text import printable

if TYPE_CHECKING:
    from jaxshard.planning.results import Candidate, Plan

_OTHERS_SHOWN = 5
_FITS = {True: "yes", False: "no", None: "?"}


def as_text(plan: "Plan") -> str:
    notes = "\n".join(
        textwrap.fill(note, 100, break_on_hyphens=False, break_long_words=False)
        for note in _notes(plan)
    )
    parts = (_title(plan), table_text(plan.candidates), notes, _code(plan))
    return printable("\n\n".join(filter(None, parts)))


def as_html(plan: "Plan") -> str:
    def element(tag: str, text: str) -> str:
        return f"<{tag}>{html.escape(printable(text))}</{tag}>"

    head, *body = _table(plan.candidates)
    rows = ["".join(element("th", cell) for cell in head)]
    rows += ["".join(element("td", cell) for cell in cells) for cells in body]
    table = f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
    notes = "".join(element("p", note) for note in _notes(plan))
    return element("p", _title(plan)) + table + notes + element("pre", _code(plan))


def table_text(candidates: "Sequence[Candidate]") -> str:
    table = _table(candidates)
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table
    )


def _table(candidates: "Sequence[Candidate]") -> list[tuple[str, ...]]:
    """A column for each layout, since there are more figures than layouts."""
    columns = [_column(candidate) for candidate in candidates]
    return [(name, *(column[name] for column in columns)) for name in columns[0]]


def _column(of: "Candidate") -> dict[str, str]:
    far = {"  between hosts": _bytes(of.between_hosts_bytes)} if of.workload.devices > HOST else {}
    return {
        "mesh": str(of.choice),
        "microbatches": str(of.choice.microbatches),
        "remat": _FITS.get(of.choice.remat, str(of.choice.remat)),  # type: ignore[arg-type]
        "sequence parallel": _FITS[of.choice.sequence_parallel],
        "parameters": _bytes(of.parameter_bytes),
        "optimizer": _bytes(of.optimizer_bytes),
        "activations": _bytes(of.activation_bytes),
        "total": _bytes(of.total_bytes),
        "fits": _FITS[of.fits],
        "sent in a step": _bytes(of.communicated_bytes),
        **far,
        "pipeline idle": f"{of.idle_share:.0%}",
        "step (estimate)": _seconds(of.estimated_seconds),
    }


def _title(plan: "Plan") -> str:
    work = plan.workload
    lora = f", LoRA rank {work.lora}" if work.lora else ""
    images_only = work.architecture.startswith(("Sam", "Siglip", "Blip2Vision"))
    length = "" if images_only else f", length {work.length}"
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
