"""Laying out a plan's words and figures as text and as HTML."""

import html
import textwrap
from typing import NamedTuple

from jaxshard.core.text import printable

Table = list[tuple[str, ...]]  # the first row is the heading


class Report(NamedTuple):
    title: str
    table: Table
    notes: list[str]
    code: str

    def as_text(self) -> str:
        notes = "\n".join(
            textwrap.fill(line, 100, break_on_hyphens=False, break_long_words=False)
            for note in self.notes
            for line in note.splitlines()
        )
        parts = (self.title, table_text(self.table), notes, self.code)
        return printable("\n\n".join(filter(None, parts)))

    def as_html(self) -> str:
        def element(tag: str, text: str) -> str:
            return f"<{tag}>{html.escape(printable(text))}</{tag}>"

        head, *body = self.table
        rows = ["".join(element("th", cell) for cell in head)]
        rows += ["".join(element("td", cell) for cell in cells) for cells in body]
        table = f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
        notes = "".join(element("p", note) for note in self.notes)
        return element("p", self.title) + table + notes + element("pre", self.code)


def table_text(table: Table) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table
    )


def shown_bytes(size: float | None) -> str:
    if size is None:
        return "?"
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:,.1f} {unit}" if size else "0"


def shown_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "?"
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
