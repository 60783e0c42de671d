"""Moved to `sources/source.py`. Delete this once nothing imports it."""

# ruff: noqa: F403
from jaxshard.io.sources.source import *
