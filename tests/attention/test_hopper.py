"""The Hopper kernels in Mosaic's interpreter, which watches for races, and compiled on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshard as js
from jaxshard.attention.terms import mask_terms
from jaxshard.attention.tiles import unmasked_range, unmasked_tiles
from tests.support import assert_close, h100
from tests.support.attention import ALL, case, run

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < (0, 12, 1), reason="needs JAX 0.12.1, which `make test-latest` has"
)


@pytest.fixture
def races(monkeypatch):
    """Collects, for each kernel that runs, whether it raced."""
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


def factored(arrays, options):
    random = np.random.default_rng(1)
    rows, columns = (random.normal(size=(1, 1, 70, side)).astype("bfloat16") for side in (19, 14))
    rows[:, :, :5, :6] = -1e20
    return arrays, options | {"bias": js.FactoredBias(rows, columns)}


def with_dropout(arrays, options):
    return arrays, options | {"dropout_rate": 0.2, "dropout_key": jax.random.key(0)}


CASES = {
    # Three wide tiles: a slot is used again, and one tile needs no mask.
    "causal": case(130, 384, 16, (1, 1), 1, "causal", dtype="float16"),
    "everything": with_dropout(*case(120, 128, 104, (2, 1), 1, ALL, (1, 1, 120, 128), "bfloat16")),
    "factored": factored(*case(70, 266, 24, (1, 1), 1, dtype="bfloat16")),
}


@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients(name, races):
    arrays, options = CASES[name]
    found = run(*arrays, implementation="hopper", **options)
    expected = run(*(a.astype("f") for a in arrays), implementation="reference", **options)
    assert_close(found, expected, float(jnp.finfo(arrays[0].dtype).eps))
    assert len(races()) >= 3 and not any(races())


def test_the_detector_finds_a_planted_race(races, monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    monkeypatch.setattr(
        plgpu, "commit_smem", lambda: None
    )  # the copy out no longer awaits the write
    q = case(8, 8, 32, (1, 1), 1, dtype="bfloat16")[0][0]
    js.flash_attention(q, q, q, implementation="hopper", interpret=True).block_until_ready()
    assert races() == [True]


def test_only_edge_tiles_are_masked():
    terms = mask_terms(64, 64, causal=True, window=40, key_mask=None, segment_ids=None)
    found = np.stack(unmasked_range(unmasked_tiles(terms, 1, (4, 4))), -1)[0]
    assert [list(range(*pair)) for pair in found] == [[], [0], [1], [2]]
    one_key = terms._replace(query_segment=terms.last_key * 0, key_segment=np.zeros((1,) * 4, "i"))
    assert (unmasked_tiles(one_key, 1, (4, 4)) == unmasked_tiles(terms, 1, (4, 4))).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float32"}, "bfloat16, float16, not float32"),
        ({"size": 256}, "head sizes up to 128"),
        ({"scale": -1.0}, "positive scale"),
        ({"threads": "2"}, "PJRT_NPROC=8"),
    ],
)
def test_refusals(options, message, monkeypatch):
    q = np.ones((1, 4, 1, options.get("size", 16)), options.get("dtype", "bfloat16"))
    if "threads" in options:
        monkeypatch.setenv("PJRT_NPROC", options["threads"])
        monkeypatch.setattr(jax, "devices", lambda _: [None])
    with pytest.raises(ValueError, match=message):
        js.flash_attention(
            q, q, q, scale=options.get("scale"), implementation="hopper", interpret=True
        )


@pytest.mark.h100
def test_it_compiles_in_a_pipeline_stage_and_a_ring():
    program = h100.attention_by_stage("hopper", context=2, tensor=2)
    assert "hopper_key_gradient" in program.as_text()
    assert {c.kind for c in h100.collectives(program)} == {"collective-permute"}
