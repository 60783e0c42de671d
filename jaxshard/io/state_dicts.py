"""Moved to `state_dict.py`. Delete this once nothing imports it."""

# ruff: noqa: F403
from jaxshard.io.state_dict import *
