"""The former path and name of `product.ragged_dot`, until the layers import that."""

from jaxshard.kernels.ragged_dot.product import ragged_dot as grouped_product

__all__ = ["grouped_product"]
