"""The `jaxshard` command: arguments and printing. JAX is imported only once a command runs."""

from jaxshard.cli.app import main

__all__ = ["main"]
