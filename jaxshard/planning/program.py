"""Parsing a compiled program's HLO text into instructions, and counting how often each runs."""

import functools
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^\s*(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$", re.M)
_NAME = re.compile(r"%([\w.-]+)")
_BRANCHES = re.compile(r"branch_computations=\{(.*?)\}")
# The pipeline names its conditionals with these scopes, to say how often each branch is taken.
_SHARE = re.compile(r'in_(\d+)_percent_of_ticks/cond"')
_ONE_CHUNK = re.compile(r'one_chunk/cond"')


class Shape(NamedTuple):
    dtype: str
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        bits = re.match(r"[a-z]+(\d+)", self.dtype)
        return self.size * (int(bits[1]) if bits else 8) // 8


class Instruction(NamedTuple):
    name: str
    opcode: str
    results: tuple[Shape, ...]  # a tuple's members, flattened
    operands: tuple[str, ...]
    attributes: str
    is_root: bool

    @property
    def nbytes(self) -> int:
        """The results' bytes, without cuBLAS's scratch space, which is the only s8 result."""
        return sum(shape.nbytes for shape in self.results if shape.dtype != "s8")

    def callee(self, attribute: str) -> str:
        """The computation that an attribute such as `body` names, or "" if there is none."""
        found = re.search(rf"\b(?:{attribute})=%([\w.-]+)", self.attributes)
        return found[1] if found else ""


Computation = dict[str, Instruction]


class Executed(NamedTuple):
    instruction: Instruction
    scope: Computation  # where its operands are defined
    times: float
    in_loop: bool


class Program:
    """The text of `compiled.as_text()`, parsed."""

    def __init__(self, text: str | None) -> None:
        text = text or ""
        self.computations: dict[str, Computation] = {}
        self.entry = ""
        for is_entry, name, body in _COMPUTATION.findall(text):
            self.computations[name] = {op.name: op for op in _instructions(body)}
            self.entry = name if is_entry else self.entry
        if not self.entry:
            raise ValueError("The text holds no compiled program. Pass compiled.as_text().")
        partitions = re.search(r"\bnum_partitions=(\d+)", text)
        self.devices = int(partitions[1]) if partitions else 1

    def fused(self, instruction: Instruction) -> Computation:
        """The instructions inside a fusion or an asynchronous call, and none for anything else."""
        if instruction.opcode not in ("fusion", "fusion-start", "async-start"):
            return {}
        inside = self.computations[instruction.callee("calls")]
        return self.fused(next(op for op in inside.values() if op.is_root)) or inside

    @functools.cached_property
    def executed(self) -> list[Executed]:
        """What one device runs, in order. A loop of unknown length counts as one trip."""
        return list(self._walk(self.entry, 1, False))

    def _walk(self, name: str, times: float, in_loop: bool) -> Iterator[Executed]:
        scope = self.computations[name]
        for instruction in scope.values():
            if instruction.opcode == "while":
                trips = _trips(instruction)
                yield from self._walk(instruction.callee("body"), times * trips, True)
                yield from self._walk(instruction.callee("condition"), times * (trips + 1), True)
            elif instruction.opcode == "conditional":
                for branch, share in _branches(instruction):
                    yield from self._walk(branch, times * share, in_loop)
            elif instruction.opcode == "call":
                yield from self._walk(instruction.callee("to_apply"), times, in_loop)
            else:
                yield Executed(instruction, scope, times, in_loop)


def _instructions(body: str) -> Iterator[Instruction]:
    for root, name, result, opcode, operands, attributes in _INSTRUCTION.findall(body):
        shapes = tuple(
            Shape(dtype, numbers(dims)) for dtype, dims in re.findall(r"(\w+)\[([\d,]*)\]", result)
        )
        operands = tuple(_NAME.findall(operands))
        yield Instruction(name, opcode, shapes, operands, attributes, bool(root))


def _branches(conditional: Instruction) -> Iterable[tuple[str, float]]:
    """Each branch and how often it is taken, from 0 to 1. If that is unknown, all count in full."""
    names = [conditional.callee(f"{outcome}_computation") for outcome in ("false", "true")]
    if listed := _BRANCHES.search(conditional.attributes):
        names = _NAME.findall(listed[1])
    if taken := _SHARE.search(conditional.attributes):
        return zip(names, (1 - int(taken[1]) / 100, int(taken[1]) / 100), strict=True)
    if _ONE_CHUNK.search(conditional.attributes):
        return [(names[0], 1)]  # they cost the same
    return [(name, 1) for name in names]


def _trips(loop: Instruction) -> int:
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
        return int(known[1])
    # The experts' overflow loop does not run when they are evenly loaded, which a plan assumes.
    return 0 if re.search(r"\boverflow\W+while\"", loop.attributes) else 1


def numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
