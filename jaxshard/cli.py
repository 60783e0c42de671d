"""The entry point of the `jaxshard` command, which the scripts in `convert/` call too."""

from jaxshard.tools.cli.app import main

__all__ = ["main"]
