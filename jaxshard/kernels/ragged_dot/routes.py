"""The former path and name of `backends.build`, until the layers' tests import that."""

from jaxshard.kernels.ragged_dot.backends import build as route

__all__ = ["route"]
