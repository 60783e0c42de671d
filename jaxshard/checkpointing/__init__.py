"""A run's state: saved, checked, restored on any mesh, and pruned."""
