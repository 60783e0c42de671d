"""Times jaxshard beside PyTorch, in alternating turns, and checks that their outputs agree.

Each row is saved as soon as it is measured, beside those that the file already has. The run ends
by printing all of them as a Markdown table.
"""

import argparse
import functools
import json
import os
import tempfile
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contest import Result, contest, fresh_processes, named
from benchmarks.cpu import rows

_LIMIT = 1200  # seconds for a run
_SIDE = 3072
_OURS, _THEIRS = "benchmarks.cpu.ours", "benchmarks.cpu.theirs"
_HEADER = (
    "| Work | jaxshard | Eager | Compiled | Ratio | Peak RSS in GB, in that order "
    "| Compiling in s, ours / theirs | Cores, rounds |"
)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def machine_limits() -> tuple[float, float]:
    """The faster library's FLOP/s in a large product, and the bytes a second of reading."""
    both = {name: functools.partial(named, name, "product", _SIDE) for name in (_OURS, _THEIRS)}
    results = contest(both, fresh_processes(), rounds=7, limit=_LIMIT)
    parts = np.array_split(np.ones(2**28, np.int32), cores())  # far beyond any cache
    with ThreadPoolExecutor(len(parts)) as pool:
        reading = min(timeit.repeat(lambda: list(pool.map(np.max, parts)), number=1, repeat=15))
    return 2 * _SIDE**3 / min(result.seconds for result in results.values()), 2**30 / reading


def race(row: rows.Row, rounds: int, with_compile: bool) -> dict[str, Result]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = (rows.write_qwen(folder),) if row.work == "split" else row.arguments
        if row.work == "route":
            arguments = (rows.write_sparse(folder, *arguments),)
        if row.work == "adapt":
            arguments = (rows.write_adapter(folder), *arguments)
        contenders = {"jaxshard": functools.partial(named, _OURS, row.work, *arguments)}
        for name in ("eager", "compiled")[: 1 + with_compile]:
            peer: Any = (_THEIRS, row.work, *arguments, name == "compiled")
            contenders[name] = functools.partial(named, *peer)
        if row.work == "route":  # the third path, batched_mm, copies a matrix for every token
            peer = (_THEIRS, row.work, *arguments, False, "eager")
            contenders["looped"] = functools.partial(named, *peer)
        return contest(contenders, fresh_processes(), rounds=rounds, limit=_LIMIT)


def figures(row: rows.Row, results: dict[str, Result], limits: tuple[float, float]) -> Any:
    ours = results["jaxshard"]
    for name in ("jaxshard", "eager"):
        if results[name].problem:
            raise SystemExit(f"{row.title}, {name}: {results[name].problem}")
    for name, peer in results.items():
        if peer.problem:
            print(f"{row.title}, {name}: left out, as {peer.problem}")
            continue
        found, expected = (np.asarray(each.output, np.float64) for each in (ours, peer))
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        if not error <= (0 if row.work == "decode" else 1e-4):
            raise SystemExit(f"{row.title}: our output and the {name} one differ by {error:.1e}.")
    least = max(row.flops / limits[0], row.traffic / limits[1])
    runs = {
        name: {
            "seconds": result.seconds,
            "share_of_limit": least / result.seconds,
            "compile_seconds": max(0, result.first_seconds - result.seconds),
            "peak_gb": result.peak_bytes / 1e9,
        }
        for name, result in results.items()
        if not result.problem
    }
    best = min(run["seconds"] for name, run in runs.items() if name != "jaxshard")
    method = {"cores": cores(), "rounds": len(ours.times)}
    return {"title": row.title, "ratio": best / ours.seconds, "runs": runs} | method


def show(found: Any) -> None:
    print(f"{found['title']}: {found['ratio']:.2f} times PyTorch's speed")
    for name, run in found["runs"].items():
        print(
            f"  {name:<9}{run['seconds']:7.2f} s {run['share_of_limit']:5.0%} of the limit, "
            f"compiling {run['compile_seconds']:4.0f} s, peak {run['peak_gb']:.2f} GB",
            flush=True,
        )


def table(measured: dict[str, Any]) -> str:
    lines = [_HEADER, "|---" * (_HEADER.count("|") - 1) + "|"]
    for found in (measured[name] for name in rows.ROWS if name in measured):
        runs = found["runs"]
        eager = [runs[name] for name in ("eager", "looped") if name in runs]
        shown = [runs["jaxshard"], min(eager, key=lambda run: run["seconds"]), runs.get("compiled")]
        cells = [
            found["title"],
            *(f"{run['seconds']:.2f} s" if run else "" for run in shown),
            f"**{found['ratio']:.2f}**",
            " / ".join(f"{run['peak_gb']:.1f}" for run in shown if run),
            " / ".join(f"{run['compile_seconds']:.0f}" for run in shown[::2] if run),
            f"{found['cores']}, {found['rounds']}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(rows.ROWS), default=list(rows.ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    parser.add_argument("--resume", action="store_true", help="skip what --out already has")
    parser.add_argument("--out", type=Path, default=Path("out/cpu_rows.json"))
    args = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    saved = json.loads(args.out.read_text()) if args.out.exists() else {"limits": {}, "rows": {}}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    if not (args.resume and str(cores()) in saved["limits"]):
        saved["limits"][str(cores())] = machine_limits()
    limits = saved["limits"][str(cores())]
    print(f"The limits: {limits[0] / 1e9:.0f} GFLOP/s, {limits[1] / 1e9:.1f} GB/s", flush=True)
    for name in args.only:
        if not (args.resume and name in saved["rows"]):
            row = rows.ROWS[name]
            saved["rows"][name] = figures(row, race(row, args.rounds, not args.eager), limits)
            show(saved["rows"][name])
            args.out.write_text(json.dumps(saved, indent=1))
    print(table(saved["rows"]))


if __name__ == "__main__":
    main()
