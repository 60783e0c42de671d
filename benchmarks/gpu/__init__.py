"""Tests and times jaxshard on a GPU: python -m benchmarks.gpu"""
