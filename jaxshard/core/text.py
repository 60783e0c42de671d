"""Showing text that came from a user or a checkpoint."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treescope.renderers import TreescopeSubtreeRenderer
    from treescope.rendering_parts import RenderableAndLineAnnotations


def printable(text: str) -> str:
    """The text with control characters escaped, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def some(names: Iterable[str], most: int = 8) -> str:
    """Lists the first few names for a message, quoted so that control characters are escaped."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def misfit(
    missing: Sequence[str], unknown: Sequence[str], most: int = 8, lack: str = "it lacks"
) -> str:
    """Says, for a message, which tensors are missing from a checkpoint and which are unknown."""
    problems = [f"{lack} {some(missing, most)}"] * bool(missing)
    problems += [f"nothing takes {some(unknown, most)}"] * bool(unknown)
    return "; ".join(problems)


class ShownBriefly:
    """Makes Treescope show a dataclass's `repr`, and not its fields, which may be whole files."""

    def __treescope_repr__(
        self, path: str | None, subtree_renderer: "TreescopeSubtreeRenderer"
    ) -> "RenderableAndLineAnnotations":
        from treescope import rendering_parts  # Flax brings it

        return rendering_parts.build_one_line_tree_node(rendering_parts.text(repr(self)), path)
