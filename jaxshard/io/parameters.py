"""Moved to `weights/parameters.py`. Delete this once nothing imports it."""

# ruff: noqa: F401, F403, I001
from jaxshard.io.weights.parameters import *
from jaxshard.io.state_dict import state_dict
