"""Checks and times the kernels and whole models on a GPU: python -m benchmarks.gpu"""
