"""The Mosaic GPU back ends, `hopper` and `mma`, which share their tiling and backward kernels.

Arrays are padded to whole tiles. No kernel uses atomics, so gradients repeat bit for bit.
"""
