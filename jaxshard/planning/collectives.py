"""Finding the collectives in a compiled program: their sizes, and which devices take part."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxshard.planning.hardware import GPUS_PER_HOST
from jaxshard.planning.program import Program, Shape, numbers

_KINDS = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"


class Collective(NamedTuple):
    """One array that a collective returns."""

    kind: str
    dtype: str
    shape: tuple[int, ...]
    in_loop: bool
    times: float  # how often it runs in a step
    group: tuple[int, ...]  # one set of devices that take part; a permute's farthest pair
    started_by: str = ""  # the instruction's name

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes_sent(self) -> int:
        """What one device sends in the whole step, if the collective runs as a ring."""
        result, members = round(self.times * Shape(self.dtype, self.shape).nbytes), len(self.group)
        if self.kind == "collective-permute":
            return result
        whole = result * members if self.kind == "reduce-scatter" else result
        laps = 2 if self.kind == "all-reduce" else 1
        return laps * whole * (members - 1) // members

    @property
    def bytes_between_hosts(self) -> int:
        """A device's share of the bytes that cross hosts. A ring has one hop out of each host."""
        hosts = len({device // GPUS_PER_HOST for device in self.group})
        return self.bytes_sent * hosts // len(self.group) if hosts > 1 else 0


def collectives(program: Program, devices: Sequence[int] = ()) -> list[Collective]:
    """The program's collectives. Pass the mesh's device ids if they are not 0, 1, 2..."""
    found, ids = [], devices or range(program.devices)
    for outer, scope, times, in_loop in program.executed:
        for instruction in program.fused(outer).values() or [outer]:
            kind = instruction.opcode.removesuffix("-done")  # a -start would list its operands too
            if kind not in _KINDS:
                continue
            start = instruction if kind == instruction.opcode else scope[instruction.operands[0]]
            group = tuple(ids[place] for place in device_group(start.attributes, ids))
            name = (start if instruction is outer else outer).name
            found += [
                Collective(kind, *shape, in_loop, times, group, name)
                for shape in instruction.results
            ]
    return found


def device_group(attributes: str, ids: Sequence[int]) -> tuple[int, ...]:
    """One group's indices into `ids`, from any of the four ways in which HLO writes groups."""
    if found := re.search(r"source_target_pairs=\{(\{.*?\})\}", attributes):
        pairs = map(numbers, found[1].split("},"))
        hosts = [device // GPUS_PER_HOST for device in ids]
        return max(pairs, key=lambda pair: abs(hosts[pair[0]] - hosts[pair[1]]))
    if found := re.search(r"replica_groups=\{\{(.*?)\}", attributes):
        return numbers(found[1])
    if found := re.search(rf"replica_groups=\[\d+,(\d+)\]<={_IOTA}", attributes):
        return tuple(_iota(found[2], found[3])[: int(found[1])].tolist())
    if found := re.search(r"replica_groups=mesh\[(.*?)\](.*?)\{(.*?)\}", attributes):
        return _along_mesh_axes(*found.groups())
    return tuple(range(len(ids)))


def _iota(dims: str, order: str | None) -> np.ndarray:
    ids = np.arange(math.prod(numbers(dims))).reshape(numbers(dims))
    return (ids.transpose(numbers(order)) if order else ids).ravel()


def _along_mesh_axes(mesh: str, order: str, chosen: str) -> tuple[int, ...]:
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh)}
    if iota := re.search(_IOTA, order):
        ids = _iota(*iota.groups())
    else:
        ids = np.array(numbers(order) or range(math.prod(sizes.values())))
    places = {name: [0] for name in sizes}
    # 'x':(2)4 is the part of axis x that has size 4, after parts whose sizes multiply to 2.
    for name, before, size in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", chosen):
        span = sizes[name] // int(before or 1)
        steps = range(0, span, span // int(size or span))
        places[name] = [place + step for place in places[name] for step in steps]
    return tuple(ids.reshape(*sizes.values())[np.ix_(*places.values())].ravel().tolist())
