"""Checks and times the attention kernels and whole models on a GPU: python -m benchmarks.gpu"""
