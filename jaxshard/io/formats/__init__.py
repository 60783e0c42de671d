"""File formats. They know tensors, and not models."""
