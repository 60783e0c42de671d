"""One layout's figures. These functions run in the worker's process."""

import collections
from typing import Any

import jax

from jaxshard.models.decoder import DecoderModel
from jaxshard.planning import roofline
from jaxshard.planning.collectives import collectives
from jaxshard.planning.hardware import GPUS, absent_devices, lowered_for
from jaxshard.planning.program import Program
from jaxshard.planning.step import TrainStep, compile_quickly
from jaxshard.planning.workload import Choice, Workload
from jaxshard.sharding.mesh import make_mesh


def stored(workload: Workload, choice: Choice) -> dict[str, Any]:
    """The exact figures, which need no compiler."""
    mesh = jax.sharding.AbstractMesh(tuple(choice.sizes.values()), tuple(choice.sizes))
    return _stored(TrainStep(workload, choice, mesh))


def compiled(
    workload: Workload, choice: Choice, kind: type[TrainStep] = TrainStep
) -> dict[str, Any]:
    gpu, devices = GPUS[workload.gpu], absent_devices(workload.gpu, workload.devices)
    step = kind(workload, choice, make_mesh(**choice.sizes, devices=devices))
    executable = compile_quickly(lowered_for(devices[0], step.traced()))
    memory, program = executable.memory_analysis(), Program(executable.as_text())
    jax.clear_caches()  # no other layout can use them
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    peak += memory.output_size_in_bytes - memory.alias_size_in_bytes
    found = collectives(program, [device.id for device in step.model.mesh.devices.flat])
    sent: collections.Counter[str] = collections.Counter()
    for each in found:
        sent[each.kind] += each.bytes_sent
    seconds = roofline.replay(program, found, gpu, isinstance(step.model, DecoderModel))
    return _stored(step) | {
        "activation_bytes": peak - step.parameter_bytes - step.optimizer_bytes,
        "bytes_by_collective": dict(sent),
        "between_hosts_bytes": sum(each.bytes_between_hosts for each in found),
        "compute_seconds": seconds.compute,
        "communication_seconds": seconds.communication,
        "waiting_seconds": seconds.waiting,
        "needed_flops": step.needed_flops(),
    }


def _stored(step: TrainStep) -> dict[str, Any]:
    return {"parameter_bytes": step.parameter_bytes, "optimizer_bytes": step.optimizer_bytes}
