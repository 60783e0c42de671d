"""Checks each back end against float64, then times kernels and models beside peers."""

import argparse
import functools
import importlib.metadata
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from benchmarks.contest import OUT_OF_TIME, Result, contest, quick_processes
from benchmarks.gpu import devices, experts, kernels, models
from jaxshard.grouped.backends import GPU_ORDER as _GROUPED
from jaxshard.planning.hardware import GPUS

_BACK_ENDS = ("hopper", "mma", "triton", "cudnn")
_IN_MODELS = ("auto", "hopper", "mma")
_PEERS = ("reference", "sdpa")  # plain XLA, and PyTorch
_PRELOADED = ("benchmarks.gpu.kernels", "benchmarks.gpu.models", "transformers.modeling_utils")
_SECONDS, _CASE_SECONDS = 560, 90


class Run:
    """Runs cases within the time limit, and writes each result as it comes."""

    def __init__(self, path: Path, smoke: bool) -> None:
        self.path, self.smoke, self.failures = path, smoke, 0
        self.deadline = time.monotonic() + _SECONDS
        self.processes = quick_processes(_PRELOADED)
        self.hung: set[str] = set()
        self.peak: float | None = None
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")

    def race(self, contenders: dict[Any, Any], rounds: int) -> dict[Any, Result]:
        """A back end that has hung once is left out, so that it cannot use up the time."""
        going = {key: each for key, each in contenders.items() if key[1] not in self.hung}
        limits: Any = {"limit": _CASE_SECONDS, "deadline": self.deadline}
        results = contest(going, self.processes, rounds=rounds, warm_up_together=True, **limits)
        self.hung |= {key[1] for key, result in results.items() if result.error == OUT_OF_TIME}
        skipped = Result(unavailable="it ran out of time earlier")
        return {key: results.get(key, skipped) for key in contenders}

    def record(self, line: str, **fields: Any) -> None:
        print(line, flush=True)
        with self.path.open("a") as file:
            print(json.dumps(fields), file=file)

    def cases(self, section: str, results: dict[Any, Result]) -> Iterator[tuple[Any, ...]]:
        """Records the contenders that gave no result, and yields the others."""
        for (case, name), result in results.items():
            label = f"{section:<9}{case:<36}{name:<11}"
            fields = {"section": section, "case": case, "contender": name}
            if result.problem:
                self.failures += result.error is not None
                problem = {"error": result.error, "unavailable": result.unavailable}
                verdict = "FAILED" if result.error else "skipped"
                self.record(f"{label}{verdict}: {result.problem}", **fields, **problem)
            else:
                yield case, result, functools.partial(self._add, label, fields)

    def _add(self, label: str, fields: dict[str, Any], text: str, **figures: Any) -> None:
        self.record(label + text, **fields, **figures)

    def check(self, calls: dict[str, kernels.Call]) -> None:
        names = list(calls)
        for start in range(0, len(names), 3):  # nothing is timed, so several may share the GPU
            contenders: Any = {
                (case, name): functools.partial(kernels.checked, calls[case], name)
                for case in names[start : start + 3]
                for name in _BACK_ENDS
            }
            self.judge(contenders, {c: float(jnp.finfo(calls[c].dtype).eps) for c in names})

    def judge(self, contenders: dict[Any, Any], tolerances: dict[str, float]) -> list[str]:
        """Each contender returns its error. Gives the names of those that did not fail."""
        results = self.race(contenders, 0)
        for case, result, add in self.cases("check", results):
            passed = bool(result.output <= tolerances[case])
            text = f"{'ok' if passed else 'FAILED'}: error {result.output:.1e}"
            add(text, passed=passed, relative_error=result.output)
            if not passed:
                self.failures, result.error = self.failures + 1, "wrong"
        return [name for (_, name), result in results.items() if result.error is None]

    def time(
        self, section: str, case: str, names: Any, build: Any, flops: float, tokens: int = 0
    ) -> None:
        repeats, rounds = (1, 1) if self.smoke else (5 if section == "model" else 20, 5)
        contenders: Any = {(case, n): functools.partial(build, n, repeats=repeats) for n in names}
        for _, result, add in self.cases(section, self.race(contenders, rounds)):
            seconds = result.seconds / repeats
            share = self.peak and flops / seconds / self.peak
            text = f"{1000 * seconds:9.3f} ms {flops / seconds / 1e12:6.0f} TFLOP/s"
            text += f" {share:4.0%} of peak" if share else ""
            text += f" {tokens / seconds:9,.0f} tokens/s" if tokens else ""
            figures = {"tflops": flops / seconds / 1e12, "tokens_per_second": tokens / seconds}
            add(text, seconds=seconds, utilisation=share, **figures)


def _describe(run: Run) -> None:
    (found,) = run.race({("machine", "jax"): devices.platform_and_kind}, 0).values()
    platform, kind = found.output or (found.problem, None)
    if platform != ("cpu" if run.smoke else "gpu"):
        sys.exit(f"JAX found no GPU ({platform}). Install the cuda extra, or pass --smoke.")
    run.peak = next((gpu.flops for gpu in GPUS.values() if gpu.name == kind), None)
    wanted = ("jax", "flax", "torch", "transformers", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")
    versions = {d.name: d.version for d in importlib.metadata.distributions() if d.name in wanted}
    line = ", ".join([str(kind), *map(" ".join, versions.items())])
    run.record(line, section="machine", device=kind, versions=versions)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="tiny shapes, on the CPU")
    parser.add_argument("--only", choices=["check", "kernels", "experts", "models"])
    parser.add_argument("--out", type=Path, default=Path("out/gpu.jsonl"))
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the contenders share one card
    if args.smoke:
        os.environ.update(JAX_PLATFORMS="cpu", PJRT_NPROC="16")
    run = Run(args.out, args.smoke)
    _describe(run)
    if args.only in (None, "check"):
        run.check(kernels.SMOKE if args.smoke else kernels.CHECKED)
    if args.only in (None, "kernels"):
        names = ("triton", "sdpa") if args.smoke else (*_BACK_ENDS, *_PEERS)
        for case, call in (kernels.SMOKE if args.smoke else kernels.TIMED).items():
            for section, backward in (("forward", False), ("backward", True)):
                build = functools.partial(kernels.timed, call, backward=backward)
                run.time(section, case, names, build, call.flops(backward))
    if args.only in (None, "experts"):
        ours, rounding = ("triton",) if args.smoke else _GROUPED, float(jnp.finfo("bfloat16").eps)
        for case, product in (experts.SMOKE if args.smoke else experts.TIMED).items():
            checks = {(case, n): functools.partial(experts.checked, product, n) for n in ours}
            right = run.judge(checks, {case: rounding})
            build = functools.partial(experts.timed, product)
            run.time("experts", case, (*right, "ragged_dot"), build, product.flops)
    if args.only in (None, "models"):
        for case, job in (models.SMOKE if args.smoke else models.TIMED).items():
            checks = {(case, n): functools.partial(models.checked, job, n) for n in _IN_MODELS}
            right = run.judge(checks, {case: models.TOLERANCE})
            build = functools.partial(models.timed, job)
            run.time("model", case, (*right, "pytorch"), build, job.flops(), job.tokens)
    print(f"{run.failures} failed. The results are in {args.out}.")
    sys.exit(bool(run.failures))


if __name__ == "__main__":
    main()
