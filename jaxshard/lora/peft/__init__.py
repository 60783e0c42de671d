"""PEFT's conventions: its config, its tensors' names, and how both map to our adapters.

Nothing here opens a file. `jaxshard.io.adapters` does, and passes in tensors that read lazily.
"""
