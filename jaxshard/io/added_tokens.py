"""Moved to `output/added_tokens.py`. Delete this once nothing imports it."""

# ruff: noqa: F403
from jaxshard.io.output.added_tokens import *
