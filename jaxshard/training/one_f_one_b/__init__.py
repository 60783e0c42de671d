"""The 1F1B and interleaved pipeline schedules, which run their own backward pass."""
