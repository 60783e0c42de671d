"""Gradients over microbatches and pipelines, and filters for what to train."""
