"""A module for each file format. They read and write `Tensor`s, and know nothing of models."""
