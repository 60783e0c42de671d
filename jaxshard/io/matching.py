"""Moved to `weights/names.py`. Delete this once nothing imports it."""

# ruff: noqa: F401, F403
from jaxshard.io.weights.names import *
from jaxshard.io.weights.names import match_tensors as match_overridden
from jaxshard.io.weights.parameters import round_to as rounded
from jaxshard.io.weights.parameters import stored_dtype
