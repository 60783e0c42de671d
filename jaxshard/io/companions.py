"""Moved to `metadata/files.py`. Delete this once nothing imports it."""

# ruff: noqa: F401, F403, I001
from jaxshard.io.metadata.files import *
from jaxshard.io.metadata.files import tokenizer_digest as digest
from jaxshard.io.metadata.files import merge_files as with_other_files
