import gc
import os
from importlib.metadata import version
from pathlib import Path

# JAX reads these when it is imported. The shapes are tiny, so half of the tests' time is compiling:
# most optimizations are off, and programs are kept on disk. JAX 0.10 still has XLA's older way to
# generate code for a CPU, which takes less than half as long.
_OLD_EMITTERS = " --xla_cpu_use_fusion_emitters=false" * version("jaxlib").startswith("0.10.")
if os.environ.get("JAXSHARD_TEST_GPU"):  # for tests/gpu, whose processes share the card
    os.environ.update(JAX_PLATFORMS="cuda,cpu", XLA_PYTHON_CLIENT_PREALLOCATE="false")
else:
    os.environ.update(
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES="8",
        PJRT_NPROC="16",
        XLA_FLAGS="--xla_cpu_parallel_codegen_split_count=1" + _OLD_EMITTERS,
        JAX_DISABLE_MOST_OPTIMIZATIONS="1",
    )
os.environ.update(
    JAX_COMPILATION_CACHE_DIR=str(Path(__file__).parent.parent / ".cache" / "jax"),
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.2",
    JAX_DEFAULT_MATMUL_PRECISION="highest",
    JAX_NUMPY_RANK_PROMOTION="raise",
    JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0",
    OMP_NUM_THREADS="1",
)

gc.set_threshold(200_000, 50, 100)  # tracing makes millions of objects, and few of them garbage

import hypothesis
import jax
import pytest

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.folders", "tests.support.sampling"]


def pytest_sessionfinish():
    gc.freeze()  # or pytest and Python would each search gigabytes for garbage on the way out


@pytest.fixture(autouse=True)
def _cache_only_what_can_be_read(request):
    """Keeps programs for absent GPUs out of the cache, from which JAX could not load them."""
    name = "jax_persistent_cache_min_compile_time_secs"
    usual = jax.config.values[name]
    if request.node.get_closest_marker("h100"):
        jax.config.update(name, float("inf"))
    yield
    jax.config.update(name, usual)


@pytest.fixture
def optimised():
    """Turns XLA's optimizations on, for inputs so large that running outlasts compiling."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def races(monkeypatch):
    """Collects, for each Mosaic kernel that is interpreted, whether it raced."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, race_detection_state
    from jax.experimental.pallas import mosaic_gpu as plgpu

    states, kind = [], race_detection_state.GPURaceDetectionState
    start = kind.__init__
    monkeypatch.setattr(
        kind, "__init__", lambda self, *a, **k: states.append(self) or start(self, *a, **k)
    )
    with plgpu.force_gpu_interpret_mode(
        plgpu.InterpretGPUParams(detect_races=True, on_race="warn")
    ):
        yield lambda: [state.races_found for state in states]
    gpu_callbacks.reset_gpu_interpret_mode_state()
