"""InstructBLIP beside PyTorch. What it shares with BLIP-2 is tested there."""

import jax
import numpy as np
import pytest
import transformers
from PIL import Image

import jaxshard as js
from jaxshard.cli import main
from tests.support import (
    FLAN,
    assert_close,
    loss_and_grads,
    mesh_of,
    oracle,
    shard_shapes,
    wide,
)
from tests.support.adapters import logits, opened, with_noise
from tests.support.blip2 import INSTRUCTED, instructed
from tests.support.text import language_model_folder
from tests.support.vision import IMAGE, QUERIES

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore:::peft")]

LLAMA = ("LlamaForCausalLM", {"num_hidden_layers": 1})
T5 = ("T5ForConditionalGeneration", FLAN | {"num_layers": 1})
BATCH = instructed()
BATCH["labels"] = np.where(BATCH["attention_mask"], BATCH["input_ids"], -100)
BATCH["labels"][:, :QUERIES] = -100


def checkpoint(text):
    qformer = {"num_hidden_layers": 2, "cross_attention_frequency": 1}
    return oracle.checkpoint(INSTRUCTED, text=text, qformer=qformer)


@pytest.mark.wide
def test_the_q_former_trains_on_a_pipeline():
    theirs, folder = checkpoint(LLAMA)
    model = js.from_pretrained(folder, mesh=mesh_of("pipeline=2,tensor=2"))
    assert shard_shapes(model.qformer.stack[1].text_mlp.up.kernel[...]) == {(8, 10)}
    found = loss_and_grads(model, BATCH, wrt=js.select("q*", "language_projection.*"))
    loss, grads = oracle.loss_and_grads(theirs, BATCH)
    trained = {n: g for n, g in grads.items() if n.startswith(("q", "language_projection"))}
    oracle.assert_same_gradients(found, (loss, trained))


@pytest.mark.parametrize("mesh", [None, wide("tensor=2")])
def test_logits_tokens_and_export_with_the_instruction_padded_on_either_side(mesh, tmp_path):
    theirs, folder = checkpoint(T5)
    model = js.from_pretrained(folder, mesh=mesh_of(mesh))
    shifts = 5 - BATCH["qformer_attention_mask"].sum(1)
    left = {
        name: np.array(list(map(np.roll, BATCH[name], shifts)))
        for name in ("qformer_input_ids", "qformer_attention_mask")
    }
    call = jax.jit(lambda model, batch: model(**batch, image_placeholders=True).logits)
    js.save_pretrained(model, tmp_path)
    exported = logits(oracle.reopen(tmp_path, INSTRUCTED), BATCH)
    found = [call(model, BATCH), call(model, BATCH | left), exported]
    assert_close(found, [logits(theirs, BATCH)] * 3)
    asked = instructed()
    expected = oracle.call(theirs.generate, asked, max_new_tokens=6)
    assert js.generate(model, **asked, max_new_tokens=6).tolist() == expected.tolist()


@pytest.mark.wide
def test_adapters_and_added_tokens_tell_the_two_vocabularies_apart(tmp_path):
    base = transformers.InstructBlipForConditionalGeneration.from_pretrained(checkpoint(LLAMA)[1])
    targets = ["query", "word_embeddings", "q_proj"]
    theirs = with_noise(base, target_modules=targets, trainable_token_indices=[3, 100])
    theirs.save_pretrained(tmp_path / "theirs")
    model = js.from_pretrained(tmp_path / "theirs")
    js.save_lora(model, tmp_path / "ours")
    found = jax.jit(lambda model: model(**BATCH).logits)(model)
    assert_close(
        [found, logits(opened(base, tmp_path / "ours"), BATCH)], [logits(theirs, BATCH)] * 2
    )
    js.resize_token_embeddings(model := js.from_pretrained(base.name_or_path), 104)
    js.save_pretrained(model, tmp_path / "grown")
    grown = oracle.reopen(tmp_path / "grown", INSTRUCTED)
    assert_close(logits(grown, BATCH)[..., :-3], logits(base, BATCH))


def test_both_tokenizers_follow_the_model_and_serve_the_command_line(tmp_path, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(language_model_folder(tmp_path)[0])
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "so", "it"]
    processor = transformers.InstructBlipProcessor(
        transformers.BlipImageProcessorPil(size={"height": 8, "width": 8}),
        tokenizer,
        transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}),
        num_query_tokens=QUERIES,
    )
    processor.save_pretrained(source := tmp_path / "source")
    theirs, folder = checkpoint(LLAMA)
    js.save_pretrained(js.from_pretrained(folder), source)
    tokenizer.save_pretrained(copy := tmp_path / "copy")  # which replaces only its own kind
    js.save_pretrained(js.from_pretrained(source), copy)
    Image.new("RGB", (9, 9), "teal").save(picture := tmp_path / "teal.png")
    reopened = transformers.AutoProcessor.from_pretrained(copy)
    inputs = dict(reopened(Image.open(picture), "so it", return_tensors="np"))
    assert inputs["qformer_input_ids"].tolist() == [[2, 5, 6, 3]]
    inputs["input_ids"][:, :QUERIES] = IMAGE
    ids = oracle.call(theirs.generate, inputs, max_new_tokens=6)[0, QUERIES:]
    flags = ["--image", str(picture), "--prompt", "so it", "--max-new-tokens", "6"]
    with pytest.raises(SystemExit, match="0"):
        main(["generate", str(copy), *flags])
    assert capsys.readouterr().out == tokenizer.decode(ids, skip_special_tokens=True) + "\n"


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (None, "so pass qformer_input_ids"),
        (np.ones((3, 5), int), r"shape \(3, 5\), but must be \[4, 1 to 12\]"),
        (np.ones((4, 13), int), r"shape \(4, 13\), but must be \[4, 1 to 12\]"),
        (np.ones((4, 6), int), r"qformer_attention_mask has shape \(4, 5\)"),
        (np.full((4, 5), 60), "qformer_input_ids holds 60"),
    ],
)
def test_a_bad_instruction_is_refused(ids, message):
    with pytest.raises(ValueError, match=message):
        js.from_pretrained(checkpoint(LLAMA)[1])(**BATCH | {"qformer_input_ids": ids})
