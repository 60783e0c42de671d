"""Meshes, the table from logical axes to mesh axes, and placing arrays."""
