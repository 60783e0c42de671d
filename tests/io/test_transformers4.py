"""Exports, opened by transformers 4, which `make test` installs beside its environment."""

import sys
from pathlib import Path

import numpy as np
import pytest

import jaxshard as js
from jaxshard.io.convert import export
from jaxshard.models.samples import sample_batch
from tests.support import FLAN, assert_close, oracle, run_python, wide

PROGRAM = """
import sys, numpy as np, torch, transformers
assert transformers.__version__.startswith("4."), "make test installs transformers 4"
for folder in sys.argv[1:]:
    cls = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    batch = {name: torch.tensor(array) for name, array in np.load(f"{folder}.npz").items()}
    output = model(**{n: t if t.is_floating_point() else t.long() for n, t in batch.items()})
    np.save(folder, next(t for name, t in output.items() if name != "loss").detach())
"""
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "rope_theta": 50.0,
}
CASES = [("Qwen2ForCausalLM", {"rope_parameters": YARN})]
MORE_CASES = [
    ("T5ForConditionalGeneration", FLAN),
    ("GPT2LMHeadModel", {}),
    ("LlamaForCausalLM", {"rope_parameters": {"rope_theta": 20.0}, "tie_word_embeddings": True}),
    ("SamModel", {}),
    ("SiglipModel", {}),
    ("SiglipVisionModel", {}),
    ("Blip2ForConditionalGeneration", {}),
    ("Blip2ForConditionalGeneration", {"text": ("T5ForConditionalGeneration", FLAN)}),
    ("Blip2ForConditionalGeneration", {"text": ("Qwen2ForCausalLM", {"rope_parameters": YARN})}),
]


@pytest.mark.oracle
@pytest.mark.parametrize("cases", [CASES, wide(MORE_CASES)], ids=["Qwen2", "the others"])
@pytest.mark.wide
def test_it_gives_the_logits_that_transformers_5_gave(cases, tmp_path):
    expected = {}
    for number, (architecture, config) in enumerate(cases):
        theirs, source = oracle.checkpoint(architecture, **config)
        model = js.from_pretrained(source)
        batch = {
            n: a.astype(int if a.dtype == "i" else "f", "C")
            for n, a in sample_batch(model, 1, 9).items()
        }
        if architecture == "SamModel":
            del batch["labels"]
        output = next(t for name, t in oracle.call(theirs, batch).items() if name != "loss")
        js.save_pretrained(model, tmp_path / f"saved{number}")
        export(source, tmp_path / f"exported{number}")
        for folder in (f"{tmp_path}/saved{number}", f"{tmp_path}/exported{number}"):
            np.savez(folder, **batch)
            expected[folder] = oracle.numpy(output)
    run_python(
        "-c", PROGRAM, *expected, PYTHONPATH=str(Path(sys.prefix, "transformers4")), USE_TORCH="1"
    )
    assert_close({folder: np.load(f"{folder}.npy") for folder in expected}, expected, 1e-5)
