"""Estimating a compiled program's time, with every kernel and link at its nominal peak."""

import collections
import math
import re
from typing import NamedTuple

from jaxshard.core.padding import round_up
from jaxshard.kernels.pallas import tile_side
from jaxshard.planning.collectives import Collective
from jaxshard.planning.hardware import Gpu
from jaxshard.planning.program import Computation, Instruction, Program, numbers

_LAUNCH, _LINK_LATENCY = 2e-6, 1e-5  # seconds
HOST_LINK = 25e9  # bytes a second over PCIe 4, which is the slowest that the cards have
# A core's first cache passes 128 bytes a cycle. A weight takes 4 from its table, and 2 each way
# through shared memory.
_EXPANDED_A_CYCLE = 16
_COST_OF_A_FLOP = {"f32": 2, "f8e4m3fn": 0.5}  # float32 runs as TF32
_IS_SYNC = '"is_sync":true'
_SLICES = ("slice", "dynamic-slice", "gather")
_IN_PLACE = {"dynamic-update-slice": 1, "scatter": 2}  # which operand holds the update
# Each attention kernel's matrix products. Both gradient kernels compute the scores again.
_ATTENTION_PRODUCTS = {"forward": 2, "query_gradient": 3, "key_gradient": 4, "bias_gradient": 2}


class Seconds(NamedTuple):
    compute: float
    communication: float
    waiting: float  # for the communication that no kernel hides


def replay(program: Program, found: list[Collective], gpu: Gpu, causal: bool) -> Seconds:
    """Simulates one device and its links. An instruction in a loop runs all its trips at once.

    A kernel takes as long as its arithmetic or its memory traffic, whichever is slower. A
    collective overlaps the kernels between its start and its end.
    """
    sending: dict[str, float] = collections.defaultdict(float)
    for collective in found:
        sending[collective.started_by] += collective.bytes_sent / gpu.link(collective.group)
    now = compute = link_free = host_free = 0.0
    arrivals: dict[str, float] = {}
    for instruction, scope, times, _ in program.executed:
        if instruction.name in sending:
            link_free = max(link_free, now) + sending[instruction.name] + times * _LINK_LATENCY
            arrivals[instruction.name] = link_free
            if not instruction.opcode.endswith("-start") or _IS_SYNC in instruction.attributes:
                now = link_free
        elif instruction.opcode == "copy-start":  # to the host's memory, or back
            size = scope[instruction.operands[0]].nbytes
            host_free = arrivals[instruction.name] = max(host_free, now) + times * size / HOST_LINK
        elif instruction.opcode.endswith("-done"):
            now = max(now, arrivals.get(instruction.operands[0], 0))
        elif moved := bytes_moved(program, instruction, scope):
            inside = program.fused(instruction)
            work = sum(_flops(op, inside, causal) for op in inside.values())
            work += _flops(instruction, scope, causal)
            limits = work / gpu.flops, moved / gpu.memory_bandwidth
            seconds = times * (max(*limits, _expanding(instruction, scope, gpu)) + _LAUNCH)
            now, compute = now + seconds, compute + seconds
    return Seconds(compute, sum(sending.values()), now - compute)


def bytes_moved(program: Program, instruction: Instruction, scope: Computation) -> int:
    """The bytes that a kernel reads and writes, or 0 if the instruction launches no kernel."""
    if fused := program.fused(instruction):
        return _traffic(fused)
    if instruction.opcode not in ("custom-call", "copy", "dot", "sort"):
        return 0
    return instruction.nbytes + sum(scope[name].nbytes for name in instruction.operands)


def _flops(instruction: Instruction, scope: Computation, causal: bool) -> float:
    """An instruction's FLOPs, in bfloat16's terms."""
    if instruction.opcode not in ("custom-call", "dot"):
        return 0
    inputs = [shape for name in instruction.operands for shape in scope[name].results]
    text = instruction.attributes
    if summed := re.search(r'lhs_contracting_dim\w+(?:":\[|=\{)([^\]}]*)', text):
        depth = math.prod(inputs[0].dims[dim] for dim in numbers(summed[1]))
        work: float = 2 * instruction.results[0].size * depth
    elif kernel := re.search(rf"(flash|hopper|mma)_({'|'.join(_ATTENTION_PRODUCTS)})", text):
        # Mosaic's operands have the heads side by side, and count as self-attention.
        size, keys = inputs[0].size, inputs[0].dims[-2]
        if kernel[1] == "flash":  # it fills its tiles with zeros, which cost arithmetic too
            *rows, queries, heads, depth = inputs[0].dims
            queries, keys = (
                round_up(n, min(tile_side(n), 64)) for n in (queries, inputs[1].dims[-3])
            )
            size = math.prod(rows) * queries * heads * tile_side(depth)
        work = 2 * _ATTENTION_PRODUCTS[kernel[2]] * size * keys / (1 + causal)
    elif re.search(r"(triton|hopper|mma)_grouped_(product|gradient)", text):
        # Every tile of the buffer counts, used or not.
        work = 2 * inputs[0].size * instruction.results[0].dims[-1]
    else:
        return 0
    return work * _COST_OF_A_FLOP.get(inputs[0].dtype, 1)


def _expanding(instruction: Instruction, scope: Computation, gpu: Gpu) -> float:
    """The seconds that the quantized dot takes to look its codes up, and 0 for any other kernel."""
    if instruction.opcode != "custom-call" or "triton_quantized_dot" not in instruction.attributes:
        return 0
    weights = 2 * scope[instruction.operands[1]].nbytes
    return weights / (_EXPANDED_A_CYCLE * gpu.cores * gpu.clock_ghz * 1e9)


def _traffic(fused: Computation) -> int:
    """The bytes that a fusion reads and writes. Of an array that it slices, only the slice."""

    def source(name: str) -> Instruction:
        return source(fused[name].operands[0]) if fused[name].opcode == "bitcast" else fused[name]

    def written(result: Instruction) -> int:
        update = _IN_PLACE.get(result.opcode)
        return (result if update is None else fused[result.operands[update]]).nbytes

    read: collections.Counter[str] = collections.Counter()
    for user in fused.values():
        for place, operand in enumerate(map(source, user.operands)):
            updated = place == 0 and user.opcode in _IN_PLACE
            if operand.opcode == "parameter" and user.opcode != "bitcast" and not updated:
                read[operand.name] += (user if user.opcode in _SLICES else operand).nbytes
    root = next(op for op in fused.values() if op.is_root)
    results = map(source, root.operands if root.opcode == "tuple" else [root.name])
    bytes_read = sum(min(size, fused[name].nbytes) for name, size in read.items())
    return bytes_read + sum(map(written, results))
