import jax.numpy as jnp
import pytest
import treescope
from flax import nnx

import jaxshard as js
from tests.support import SHARDED, bytes_by_device, tiny


def test_summary_gives_what_a_device_holds():
    model = tiny(mesh=SHARDED)
    table = js.summary(model)
    assert set(bytes_by_device(model).values()) == {table.bytes_per_device}
    assert table.parameters == sum(value.size for value in js.state_dict(model).values())
    (line,) = (line for line in str(table).splitlines() if "h.*.mlp.c_fc.weight" in line)
    assert " ".join(line.split()[1:]) == "2 x (32, 128) float32 fsdp, tensor 8,192"


def test_names_stay_text():
    table = js.summary(nnx.Dict({"<script>\x1b[2J": nnx.Param(jnp.ones(2))}))
    assert "&lt;script&gt;" in table._repr_html_()
    assert "\x1b" not in str(table)


@pytest.mark.each_jax
def test_treescope_shows_the_layers_and_not_the_checkpoint_s_files():
    model = tiny(mesh=SHARDED)
    model.origin.files["tokenizer.json"] = b"a whole vocabulary"
    page = treescope.render_to_html(model, compressed=False)
    assert "GPTBlock" in page and "Layout(data=2, fsdp=2, tensor=2)" in page
    assert "a whole vocabulary" not in page and "frozenset" not in page
