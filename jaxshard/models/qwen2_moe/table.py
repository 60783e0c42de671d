"""Qwen2-MoE's weight table. Files may also hold the experts one by one."""

from jaxshard.models.naming import nested
from jaxshard.models.qwen2 import table

_MIXTURE = {
    "gate": "router",
    "experts.gate_up_proj": "experts_in.kernel",
    "experts.down_proj": "experts_out.kernel",
    **{f"shared_expert.{part}_proj": f"shared.{part}" for part in ("gate", "up", "down")},
    "shared_expert_gate": "shared_gate",
}
MIXTURES = nested(_MIXTURE, "layers.{}.mlp.", "stack.layers.{}.mlp.")
TABLE = table.TABLE | MIXTURES
