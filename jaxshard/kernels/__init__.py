"""What GPU kernels share, whatever they compute: the card, their vetting, and Mosaic's engines."""
