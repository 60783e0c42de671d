"""Tests jaxshard on a GPU, and times it beside PyTorch. The most valuable results come first.

It needs no network, and ends within nine minutes. Run it again to go on where it stopped.
"""

import argparse
import functools
import itertools
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

_STARTED = time.monotonic()  # before the slow imports

from benchmarks.gpu import (  # noqa: E402
    attention,
    devices,
    engine,
    experts,
    in_jaxshard,
    in_pytorch,
    jobs,
    tracking,
)
from benchmarks.gpu.record import OK, Record, line_of  # noqa: E402
from benchmarks.gpu.run import OutOfTimeError, Run  # noqa: E402
from jaxshard.kernels.ragged_dot.backends import RAGGED_DOT  # noqa: E402

_UNFINISHED = 3  # the exit status if nothing failed, but work is left
_PEERS = (*in_pytorch.MODES, *engine.PEERS)


def _library(contender: str) -> ModuleType:
    return in_pytorch if contender in in_pytorch.MODES else in_jaxshard


def _models(run: Run, section: str, cases: dict[str, jobs.Job], *names: str) -> None:
    for case, job in cases.items():
        case, job = (f"tiny {case}", jobs.tiny(job)) if run.smoke else (case, job)
        builders: dict[str, Callable] = {
            name: functools.partial(_library(name).timed, job, name) for name in names
        }
        run.time(section, case, builders, job.flops(), job.tokens, whole_model=True)


def _engine(run: Run, section: str, *names: str) -> None:
    for (case, job), name in itertools.product(jobs.REQUESTS.items(), names):
        case, job = (f"tiny {case}", jobs.tiny(job)) if run.smoke else (case, job)
        run.time(
            section,
            case,
            {name: functools.partial(engine.timed, job, name)},
            None,
            sum(engine.Requests.of(job).new_tokens),
            whole_model=True,
            turns=engine.TURNS[name],
            least_bytes=engine.least_bytes(job),
        )


def _attention(run: Run) -> None:
    names = ("hopper", "cudnn", "triton", "mma", "sdpa", "reference")  # the last is plain XLA
    for case, call in (attention.SMOKE if run.smoke else attention.TIMED).items():
        for direction, backward in (("forward", False), ("backward", True)):
            builders: dict[str, Callable] = {
                name: functools.partial(attention.timed, call, name, backward) for name in names
            }
            run.time("attention", f"{case}, {direction}", builders, call.flops(backward))


def _experts(run: Run) -> None:
    for case, product in (experts.SMOKE if run.smoke else experts.TIMED).items():
        builders: dict[str, Callable] = {
            name: functools.partial(experts.timed, product, name)
            for name in (
                *(b.name for b in RAGGED_DOT.backends if b.platform == "gpu"),
                "ragged_dot",
            )
        }
        run.time("experts", case, builders, product.flops)


def _tracking(run: Run) -> None:
    for case, video in (tracking.SMOKE if run.smoke else tracking.TIMED).items():
        builders: dict[str, Callable] = {
            name: functools.partial(tracking.timed, video, name)
            for name in ("auto", *in_pytorch.MODES)
        }
        run.time("tracking", case, builders, None, whole_model=True)


def _compile(run: Run) -> None:
    """A smoke run's shapes are tiny, so this shows that the real ones compile and fit."""
    for case, job in jobs.ALL.items() if run.smoke else ():
        if job.trains:
            run.measure(
                "compile", case, "auto", functools.partial(in_jaxshard.compiled_for_h100, job)
            )


SECTIONS: dict[str, Callable[[Run], None]] = {
    "kernels": lambda run: run.tests("kernels"),
    "train": lambda run: _models(run, "train", jobs.SMALL, "auto", *in_pytorch.MODES),
    "engine": lambda run: _engine(run, "engine", "auto"),
    "attention": _attention,
    "train-3b": lambda run: _models(run, "train-3b", jobs.LARGE, "auto", *in_pytorch.MODES),
    "float8": lambda run: _models(run, "float8", jobs.LARGE, "float8"),
    "models": lambda run: run.tests("models", whole_model=True),
    "hopper": lambda run: _models(run, "hopper", jobs.SMALL | jobs.LARGE, "hopper"),
    "jobs": lambda run: _models(run, "jobs", jobs.MORE, "auto", *in_pytorch.MODES),
    "engine-hf": lambda run: _engine(run, "engine-hf", *engine.PEERS),
    "experts": _experts,
    "tracking": _tracking,
    "compile": _compile,
}


def _summarize(record: Record) -> None:
    """Prints our speed on each whole model as a multiple of PyTorch's best, and the failures."""
    timed = [row for row in record.rows().values() if row["status"] == OK and "seconds" in row]
    for row in timed:
        peers = [p for p in timed if p["case"] == row["case"] and p["contender"] in _PEERS]
        if peers and row["contender"] not in _PEERS:
            ratio = min(peer["seconds"] for peer in peers) / row["seconds"]
            against = f"PyTorch ({' and '.join(peer['contender'] for peer in peers)})"
            print(f"{row['case']}, {row['contender']}: {ratio:.2f} times the speed of {against}")
        plain = [p for p in timed if (p["case"], p["contender"]) == (row["case"], "auto")]
        if plain and row["contender"] == "float8":
            ratio = plain[0]["seconds"] / row["seconds"]
            print(f"{row['case']}, float8: {ratio:.2f} times our speed in bfloat16")
    for row in record.failures():
        print(line_of(row))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("out/gpu"), help="the folder for the results")
    add("--smoke", action="store_true", help="tiny shapes on the CPU; the real ones only compile")
    add("--only", nargs="+", choices=list(SECTIONS), default=list(SECTIONS), help="sections")
    add("--match", default="", help="a regular expression for the cases and contenders to run")
    add("--retry", action="store_true", help="runs again what has failed")
    add("--seconds", type=float, default=525, help="after which this call stops")
    args = parser.parse_args()
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", HF_HUB_OFFLINE="1")
    os.environ.update(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    if args.smoke:
        os.environ.update(JAX_PLATFORMS="cpu", PJRT_NPROC="16", OMP_NUM_THREADS="1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that no process stays
    record, left = Record(args.out, args.match, args.retry), [*args.only]
    run = Run(record, args.smoke, _STARTED + args.seconds)
    try:
        run.record_machine(devices.identify)
        while left:
            SECTIONS[left[0]](run)
            del left[0]
    except OutOfTimeError:
        pass
    _summarize(record)
    print(f"{len(record.failures())} failed. The results are in {record.path}.")
    if left:
        print(f"Time is up. Run this again with the same folder, for {', '.join(left)}.")
    sys.exit(1 if record.failures() else _UNFINISHED if left else 0)


if __name__ == "__main__":
    main()
