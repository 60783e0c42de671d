"""One of two processes, with two devices each: RANK ADDRESS FOLDER"""

import dataclasses
import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxshard as js
from jaxshard.checkpointing import state
from jaxshard.io.formats import safetensors
from jaxshard.sharding.processes import ProcessGroup
from tests.support import text_batch
from tests.support.steps import Adapted, flip_a_bit

rank, address, folder = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
batch = text_batch()
own_rows = {name: rows[4 * rank : 4 * rank + 4] for name, rows in batch.items()}
state._SMALL = 64  # so that both processes write parts of these tiny tensors
report = {"read": 0}


def on(sharding):
    return lambda a: jax.make_array_from_callback(a.shape, sharding, np.asarray(a).__getitem__)


def counted(tensor):
    def read_region(region):
        values = tensor.read_region(region)
        report["read"] += values.size
        return values

    return dataclasses.replace(tensor, read_region=read_region)


read_file = safetensors.read_file
safetensors.read_file = lambda path: {k: counted(t) for k, t in read_file(path).items()}
with pytest.raises(ValueError, match="must cover all"):
    js.make_mesh(tensor=2)

# Rows lie with their process on the first mesh, and on both processes on the second.
for mesh in (js.make_mesh(data=2, tensor=2), js.make_mesh(pipeline=2, tensor=2)):
    local, whole = js.shard_batch(own_rows, mesh, local=True), js.shard_batch(batch, mesh)
    assert all((local[name] == whole[name]).all() for name in batch)
with pytest.raises(ValueError, match="same shapes"):
    js.shard_batch(text_batch(length=5 + rank), mesh, local=True)

model = js.from_pretrained(folder / "source", mesh=mesh)
report["read in loading"] = report["read"]
optimizer = js.place(nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), mesh)


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer, batch):
    loss, grads = js.value_and_grad(model, batch, microbatches=2)
    optimizer.update(model, grads)
    return loss


report["loss"] = float(step(model, optimizer, local))
with js.Checkpoints(folder / "checkpoints") as checkpoints:
    checkpoints.save(1, model, optimizer, extra={"from": "both"})
    other = js.from_pretrained(folder / "source", mesh=js.make_mesh(fsdp=4))
    unplaced = nnx.Optimizer(other, optax.sgd(0.1), wrt=nnx.Param)
    assert checkpoints.restore(other, unplaced) == (1, {"from": "both"})
    checkpoints.save(2, other, unplaced)
    checkpoints.save(3, other, unplaced)
    checkpoints.wait()
    # Only the second process reads what is harmed, and both must fall back.
    ProcessGroup().first(lambda: flip_a_bit(folder / "checkpoints", "3/state/ocdbt.process_1"))
    with pytest.warns(UserWarning, match="EARLIER STEP 2"):
        assert checkpoints.restore(other, unplaced)[0] == 2
    with pytest.raises(FileExistsError, match="Another run"):
        js.Checkpoints(folder / "checkpoints").save(4, other)
# The second process alone writes the end of a frozen table, which changes and then diverges.
adapted, everywhere = Adapted(), jax.NamedSharding(mesh, jax.P())
with js.Checkpoints(folder / "adapted", keep=1) as checkpoints:
    for number, last in enumerate((1, 1, 2, np.nan)):
        adapted.c.set_value(np.append(Adapted().c[:-1], np.float32(last)))
        nnx.update(adapted, jax.tree.map(on(everywhere), nnx.state(adapted)))
        checkpoints.save(number, adapted)
    assert checkpoints.steps == [2, 3] and len(list(folder.glob("adapted/base-*"))) == 3
    with pytest.warns(UserWarning, match="EARLIER STEP 2"):
        checkpoints.restore(adapted := Adapted(9))
    assert adapted.c[-1] == 2 and adapted.a[0] == Adapted().a[0]
report["generated"] = js.generate(model, [[5, 9, 14]], max_new_tokens=3).tolist()
with pytest.raises(OSError, match="holds no model|first process"):
    js.save_pretrained(model, folder)
js.save_pretrained(model, folder / "trained")
assert (folder / "trained/config.json").exists()
(folder / f"{rank}.json").write_text(json.dumps(report))
