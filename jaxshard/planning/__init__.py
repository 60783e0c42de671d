"""Choosing a mesh by compiling the train step for GPUs that are not there."""
