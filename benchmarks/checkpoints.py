"""Saving and restoring GPT-2 with Adam's state, with and without checksums, beside Orbax.

python -m benchmarks.checkpoints [--rounds 5] [--scratch FOLDER]
"""

import argparse
import collections
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import jax
import optax
import orbax.checkpoint as ocp
import transformers
from flax import nnx

import jaxshard as js
from jaxshard.io.formats import orbax_arrays

Actions = dict[str, Callable[[], object]]  # what to time, in order; the results are ignored


def with_jaxshard(folder: Path, model: nnx.Module, optimizer: nnx.Optimizer) -> Actions:
    checkpoints = js.Checkpoints(folder)
    return {
        "save returns": lambda: checkpoints.save(1, model, optimizer),
        "then the writing": checkpoints.close,
        "restore": lambda: checkpoints.restore(model, optimizer),
    }


def with_orbax(folder: Path, model: nnx.Module, optimizer: nnx.Optimizer) -> Actions:
    checkpointer, arrays = ocp.StandardCheckpointer(), jax.tree.leaves((model, optimizer))
    return {
        "save returns": lambda: checkpointer.save(folder / "1", arrays),
        "then the writing": checkpointer.wait_until_finished,
        "restore": lambda: checkpointer.restore(folder / "1", arrays),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", type=Path)
    args = parser.parse_args()
    model = js.from_config(transformers.GPT2Config(), rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    optimizer.update(model, nnx.state(model, nnx.Param))  # zeros would compress to nothing
    print(f"{sum(array.nbytes for array in jax.tree.leaves((model, optimizer))) / 1e9:.2f} GB")
    codecs = orbax_arrays._CODECS
    contenders = {"jaxshard": (with_jaxshard, codecs), "no checksums": (with_jaxshard, codecs[:-1])}
    contenders["Orbax"] = (with_orbax, codecs)
    seconds = {name: collections.defaultdict[str, list[float]](list) for name in contenders}
    for _ in range(args.rounds):
        for name, (build, chosen) in contenders.items():
            with (
                tempfile.TemporaryDirectory(dir=args.scratch) as folder,
                mock.patch.object(orbax_arrays, "_CODECS", chosen),
            ):
                for action, run in build(Path(folder).absolute(), model, optimizer).items():
                    started = time.perf_counter()
                    run()
                    seconds[name][action].append(time.perf_counter() - started)
    for name, actions in seconds.items():
        shown = (f"{action} {statistics.median(times):.2f} s" for action, times in actions.items())
        print(f"{name:<14}{', '.join(shown)}")


if __name__ == "__main__":
    main()
