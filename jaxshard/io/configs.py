"""Moved to `metadata/config.py`. Delete this once nothing imports it."""

# ruff: noqa: F401, F403, I001
from jaxshard.io.metadata.config import *
from jaxshard.io.metadata.config import merge_fields as merged
from jaxshard.io.metadata.config import changed_fields as changes
from jaxshard.io.metadata.config import conflicting_fields as unmet
from jaxshard.io.metadata.config import settle_config as settle
