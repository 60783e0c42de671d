"""Moved to `save.py`. Delete this once nothing imports it."""

# ruff: noqa: F403
from jaxshard.io.save import *
