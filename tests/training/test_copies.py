import jax
import numpy as np
import pytest
from flax import nnx

import jaxshard as js
from tests.support import SHARDED, tiny

pytestmark = pytest.mark.each_jax


def test_a_copy_outlives_a_donated_model():
    model = tiny(mesh=SHARDED, config={"n_layer": 1})
    copy, clone = js.copy_model(model), nnx.clone(model)
    assert jax.tree.structure(copy) == jax.tree.structure(model)
    assert jax.tree.leaves(js.shardings(copy)) == jax.tree.leaves(js.shardings(model))
    before = jax.tree.map(lambda array: np.array(array + 0), nnx.state(model, nnx.Param))
    jax.jit(lambda own: jax.tree.map(lambda array: array * 2, own), donate_argnums=0)(model)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(copy, nnx.Param), before)
    with pytest.raises(ValueError, match="were donated to a step"):
        js.copy_model(clone)
