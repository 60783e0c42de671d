"""Matching a checkpoint's tensors with a model's parameters, and moving values between them."""
