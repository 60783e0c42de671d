"""What the Mosaic GPU kernels share: one engine for Hopper's wgmma and one for mma."""
