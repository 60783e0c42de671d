"""Moved to `metadata/generation_config.py`. Delete this once nothing imports it."""

# ruff: noqa: F401, F403
from jaxshard.io.metadata.generation_config import *
from jaxshard.io.metadata.generation_config import generation_config_from as settings_after
