"""Finding checkpoints, reading them into shards, and writing them back."""
