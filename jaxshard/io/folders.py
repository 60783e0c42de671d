"""Moved to `output/folder.py`. Delete this once nothing imports it."""

# ruff: noqa: F403
from jaxshard.io.output.folder import *
