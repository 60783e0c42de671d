"""Training checkpoints: saving a run's state, checking it, restoring it on any mesh, pruning."""
