import pytest

import jaxshard as js
from tests.support import loss_and_grads, mesh_of, oracle, text_batch, wide

pytestmark = pytest.mark.oracle

LIKE_350M = {"do_layer_norm_before": False, "word_embed_proj_dim": 10}
BARE = {"enable_bias": False, "layer_norm_elementwise_affine": False, "tie_word_embeddings": False}


@pytest.mark.parametrize(
    ("config", "mesh"),
    [
        (LIKE_350M | {"num_hidden_layers": 1}, None),
        wide(LIKE_350M, "pipeline=2,tensor=2"),
        wide(BARE | {"_remove_final_layer_norm": True}, None),
    ],
)
def test_loss_gradients_tokens_and_export(config, mesh, tmp_path):
    theirs, folder = oracle.checkpoint("OPTForCausalLM", **config)
    model, batch = js.from_pretrained(folder, mesh=mesh_of(mesh)), text_batch(4)
    batch["labels"] = batch["input_ids"]  # padding too, which has a position of its own
    found = loss_and_grads(model, batch, microbatches=2)
    oracle.assert_same_gradients(found, oracle.loss_and_grads(theirs, batch))
    js.save_pretrained(model, tmp_path)
    prompts = {name: batch[name][:, ::-1] for name in ("input_ids", "attention_mask")}
    reopened = oracle.reopen(tmp_path, "OPTForCausalLM")
    expected = oracle.call(reopened.generate, prompts, max_new_tokens=6)
    assert js.generate(model, **prompts, max_new_tokens=6).tolist() == expected.tolist()
