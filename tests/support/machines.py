"""Machines that are made up."""

import os


def fake_gpu(folder, driver, capability):
    """Writes an `nvidia-smi` that answers queries, and returns a PATH that finds it."""
    answers = f"s/--query-gpu=//; s/name/NVIDIA GPU/; s/driver_version/{driver}/"
    script = folder / "nvidia-smi"
    script.write_text(
        f"#!/bin/sh\necho \"$1\" | sed '{answers}; s/compute_cap/{capability}/; s/,/, /g'\n"
    )
    script.chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"
