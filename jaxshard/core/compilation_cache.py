"""JAX's persistent compilation cache, in a folder of the user's own."""

import contextlib
import os
from pathlib import Path

import jax

_MOST_BYTES = 8 * 10**9


def enable_compilation_cache() -> str | None:
    """Keeps compiled programs on disk, so that the next run starts sooner. Returns the folder.

    Call it before anything compiles. A folder that JAX was given already, as by
    `JAX_COMPILATION_CACHE_DIR`, stays. Otherwise it is `~/.cache/jaxshard/compiled`, where the
    least recently used programs give way at 8 GB. Several processes get no such default: only
    the first writes, so they need a folder that all of them share.
    """
    if (
        jax.config.values["jax_compilation_cache_dir"] is None
        and not jax.distributed.is_initialized()
    ):
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = caches / "jaxshard" / "compiled"
        with contextlib.suppress(OSError):  # as in a container whose home is read-only
            folder.mkdir(0o700, parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
    return jax.config.values["jax_compilation_cache_dir"]
