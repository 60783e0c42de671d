"""The train step: `js.value_and_grad` (start at gradients.py), `js.jit`, and what to train."""
