"""Measuring the memory, communication and time of one choice, as fields of a `Candidate`."""

import collections
from typing import Any

import jax
from flax import nnx

from jaxshard.models.decoder import DecoderModel
from jaxshard.planning import roofline
from jaxshard.planning.collectives import collectives
from jaxshard.planning.hardware import GPUS, absent_devices, lowered_for
from jaxshard.planning.program import Program
from jaxshard.planning.step import TrainStep, compile_quickly
from jaxshard.planning.workload import Choice, Workload
from jaxshard.sharding.mesh import make_mesh


def stored(workload: Workload, choice: Choice) -> dict[str, Any]:
    """The bytes of the parameters and the optimizer, which are exact and need no compiler."""
    mesh = jax.sharding.AbstractMesh(tuple(choice.sizes.values()), tuple(choice.sizes))
    return TrainStep(workload, choice, mesh).stored_bytes()


def compiled(
    workload: Workload, choice: Choice, kind: type[TrainStep] = TrainStep
) -> dict[str, Any]:
    """Compiles the step for the workload's GPUs, and reads all figures off the program."""
    gpu, devices = GPUS[workload.gpu], absent_devices(workload.gpu, workload.devices)
    step = kind(workload, choice, make_mesh(**choice.sizes, devices=devices))
    executable = compile_quickly(lowered_for(devices[0], step.traced()))
    memory, program = executable.memory_analysis(), Program(executable.as_text())
    assert memory is not None  # XLA's GPU compiler always gives one
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    peak += memory.output_size_in_bytes - memory.alias_size_in_bytes
    found = collectives(program, [device.id for device in step.model.mesh.devices.flat])
    sent: collections.Counter[str] = collections.Counter()
    for collective in found:
        sent[collective.kind] += collective.bytes_sent
    causal = any(isinstance(part, DecoderModel) for _, part in nnx.iter_modules(step.model))
    seconds = roofline.replay(program, found, gpu, causal)
    stored_bytes = step.stored_bytes()
    return stored_bytes | {
        "activation_bytes": peak - sum(stored_bytes.values()),
        "host_bytes": memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes,
        "bytes_by_collective": dict(sent),
        "between_hosts_bytes": sum(collective.bytes_between_hosts for collective in found),
        "compute_seconds": seconds.compute,
        "communication_seconds": seconds.communication,
        "waiting_seconds": seconds.waiting,
        "needed_flops": step.needed_flops(),
    }
