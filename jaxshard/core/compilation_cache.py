"""Turning on JAX's persistent compilation cache, with a default folder and size."""

import contextlib
import os
from pathlib import Path

import jax

_MAX_BYTES = 8 * 10**9


def enable_compilation_cache() -> str | None:
    """Keeps compiled programs on disk, so that the next run starts sooner. Returns the folder.

    Call it before anything compiles. A folder that JAX already has, as from
    `JAX_COMPILATION_CACHE_DIR`, is kept. The default is `~/.cache/jaxshard/compiled`, limited to
    the 8 GB most recently used. A run of several processes gets no default, because only its first
    process writes, so all of them need one shared folder.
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
            jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
    return jax.config.values["jax_compilation_cache_dir"]
