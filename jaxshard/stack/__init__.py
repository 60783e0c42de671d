"""Running a model's layers: unrolled, scanned, pipelined, or over a cache."""
