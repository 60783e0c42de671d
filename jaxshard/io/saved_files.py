"""Moved to `output/tokenizer.py`. Delete this once nothing imports it."""

# ruff: noqa: F401, F403
from jaxshard.io.output.tokenizer import *
from jaxshard.io.output.tokenizer import files_to_save as files_of_model
