"""Options for XLA that suit a step on a mesh."""

import jax

from jaxshard.sharding.layout import Layout, MeshLike

_FOR_GPUS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # Merging q, k and v's products copies their weights, and keeps their gradients from being
    # added up inside the product.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # FSDP then gathers an attention's four weights at once. XLA hides one gather at a time behind
    # each large product, and a layer has too few of those for more.
    "xla_gpu_all_gather_combine_threshold_bytes": 2**26,
}


def compiler_options(mesh: MeshLike = None) -> dict[str, bool | int]:
    """Returns the `compiler_options` to give `jit` for a train step. Only a GPU has any."""
    mesh = mesh.mesh if isinstance(mesh, Layout) else mesh
    device = mesh.devices.flat[0] if isinstance(mesh, jax.sharding.Mesh) else jax.devices()[0]
    return dict(_FOR_GPUS) if device.platform == "gpu" else {}
