"""Options for XLA that suit a step on a mesh."""

from jaxshard.sharding.layout import Layout, MeshLike, target_device

_FOR_GPUS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # Merging q, k and v's products copies their weights, and keeps their gradients from being
    # added up inside the product.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # FSDP then gathers an attention's four weights at once. XLA hides one gather at a time behind
    # each large product, and a layer has too few of those for more.
    "xla_gpu_all_gather_combine_threshold_bytes": 2**26,
    # A large gradient then leaves as soon as it exists, behind the next one's product.
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**24,
}


def compiler_options(mesh: MeshLike = None) -> dict[str, bool | int]:
    """Returns the `compiler_options` to give `jit` for a train step. Only a GPU has any."""
    device = target_device(mesh if isinstance(mesh, Layout) else Layout(mesh))
    return dict(_FOR_GPUS) if device.platform == "gpu" else {}
