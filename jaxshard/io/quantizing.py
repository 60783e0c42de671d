"""Moved to `weights/quantize.py`. Delete this once nothing imports it."""

# ruff: noqa: F401, F403
from jaxshard.io.weights.quantize import *
from jaxshard.io.weights.quantize import quantize_tensor as encoded
