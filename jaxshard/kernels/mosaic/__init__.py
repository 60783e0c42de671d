"""What Mosaic GPU kernels share: the `Engine` contract, and its `wgmma` and `mma` versions."""
