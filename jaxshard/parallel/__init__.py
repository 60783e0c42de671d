"""Meshes, the table from logical to mesh axes, and pipeline schedules."""

from jaxshard.parallel.layout import Layout
from jaxshard.parallel.schedule import Schedule

__all__ = ["Layout", "Schedule"]
