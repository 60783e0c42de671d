import jax.numpy as jnp
from flax import nnx

import jaxshard as js
from tests.support import bytes_by_device, tiny


def test_summary_gives_what_a_device_holds():
    model = tiny(mesh="fsdp=2,tensor=2")
    table = js.summary(model)
    assert set(bytes_by_device(model).values()) == {table.bytes_per_device}
    assert table.parameters == sum(value.size for value in js.state_dict(model).values())
    (line,) = (line for line in str(table).splitlines() if "h.*.mlp.c_fc.weight" in line)
    assert line.split()[1:] == ["(2,", "32,", "128)", "float32", "-,", "fsdp,", "tensor", "8,192"]


def test_names_stay_text():
    table = js.summary(nnx.Dict({"<script>\x1b[2J": nnx.Param(jnp.ones(2))}))
    assert "&lt;script&gt;" in table._repr_html_()
    assert "\x1b" not in str(table)
