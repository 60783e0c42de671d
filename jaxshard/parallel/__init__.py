"""Meshes, the table from logical to mesh axes, and pipeline schedules."""

from jaxshard.parallel.layout import DEFAULT_RULES, Layout
from jaxshard.parallel.schedule import Schedule

__all__ = ["DEFAULT_RULES", "Layout", "Schedule"]
