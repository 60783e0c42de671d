"""Stand-ins for a GPU, its driver and a compiler that crashes."""

import os
import types


def fake_gpu(folder, driver, capability):
    """Writes an `nvidia-smi` that answers queries, and returns a PATH that finds it."""
    answers = f"s/--query-gpu=//; s/name/NVIDIA GPU/; s/driver_version/{driver}/"
    script = folder / "nvidia-smi"
    script.write_text(
        f"#!/bin/sh\necho \"$1\" | sed '{answers}; s/compute_cap/{capability}/; s/,/, /g'\n"
    )
    script.chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def abort(*_):
    os.abort()


class Gpu:
    platform, device_kind, core_count = "gpu", "NVIDIA GPU", 100

    def __init__(self, capability="9.0", runtime="pjrt"):
        self.compute_capability = capability
        self.client = types.SimpleNamespace(runtime_type=runtime)


class Tpu:
    """One core of a chip, in a slice."""

    platform, num_cores = "tpu", 1
    client = types.SimpleNamespace(runtime_type="pjrt")

    def __init__(self, kind="TPU v5 lite", coords=(0, 0, 0), core=0, slice_index=0, process=0):
        self.device_kind, self.coords, self.core_on_chip = kind, coords, core
        self.slice_index, self.process_index = slice_index, process
