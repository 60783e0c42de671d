"""Two processes with a core each, on loopback, that do a piece of work in step."""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import Any

from benchmarks.contest import UnavailableError, fresh_processes


def in_step(half: Callable[..., Callable[[], Any]], *arguments: Any) -> Callable[[], Any]:
    """`half(rank, address, *arguments)` returns one process's work. This process is rank 0."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if len(cores) < 2:
        raise UnavailableError("it needs two cores, and Linux to assign them")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    pipe, other_end = fresh_processes().Pipe()
    _move_to(cores[1])  # which the partner inherits
    fresh_processes().Process(target=_follow, args=(other_end, half, address, *arguments)).start()
    _move_to(cores[0])
    own = half(0, address, *arguments)

    def work() -> Any:
        pipe.send("run")
        result = own()
        pipe.recv()
        return result

    return work


def _move_to(core: int) -> None:
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {core})


def _follow(pipe: Any, half: Any, address: str, *arguments: Any) -> None:
    work = half(1, address, *arguments)
    with contextlib.suppress(EOFError, OSError):
        while pipe.recv():
            pipe.send(work())
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # from here it only laments rank 0's end
    os._exit(0)  # rank 0 is gone, and an orderly exit would wait for it
