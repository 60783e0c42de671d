"""What the Mosaic GPU back ends share: the tiling, the masks on a tile, and the backward kernels.

They differ in their engine, which moves tiles and multiplies them. Arrays are padded to whole
tiles. No kernel uses atomics, so gradients repeat bit for bit.
"""
