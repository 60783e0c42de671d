"""Showing a table of strings as text or as HTML. Its first row holds the headings."""

import html
from collections.abc import Sequence

from jaxshard.core.text import printable

Table = Sequence[Sequence[str]]


def table_text(table: Table, left_aligned: int = 1) -> str:
    """Aligns the first `left_aligned` columns to the left, and the others to the right."""
    columns = []
    for number, column in enumerate(zip(*table, strict=True)):
        cells, align = list(map(printable, column)), "<" if number < left_aligned else ">"
        columns.append([f"{cell:{align}{max(map(len, cells))}}" for cell in cells])
    return "\n".join("  ".join(row) for row in zip(*columns, strict=True))


def table_html(table: Table, has_total: bool = False) -> str:
    """With `has_total`, the last row is set like the headings."""
    rows = ""
    for number, cells in enumerate(table, start=1):
        tag = "th" if number == 1 or (has_total and number == len(table)) else "td"
        rows += f"<tr>{''.join(html_element(tag, cell) for cell in cells)}</tr>"
    return f"<table>{rows}</table>"


def html_element(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(printable(text))}</{tag}>"
