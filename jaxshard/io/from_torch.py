"""Moved to `load.py`. Delete this once nothing imports it."""

# ruff: noqa: F403
from jaxshard.io.load import *
