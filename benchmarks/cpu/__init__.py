"""jaxshard beside `transformers` on PyTorch, on this machine's CPU: python -m benchmarks.cpu"""
