"""Keeping autocast's copies of weights out of what a compiled graph saves for backward.

Our saved-tensor hooks recognise a weight, but not a cast of it that a graph makes internally. So
the compiler is told to recompute those casts in backward. See [Note: saved weights] in
`autograd/saved.py`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.utils.checkpoint import CheckpointPolicy

from shardtensor import internals
from shardtensor.comm import process

_CASTS = torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default


@process.changes_torch
def recompute_casts_of_weights() -> list[process.Undo]:
    return [internals.add_joint_graph_pass(_mark_casts)]


def _mark_casts(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    pairs = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False)
    made_of_weights = {node for node, value in pairs if isinstance(value, nn.Parameter)}
    for node in module.graph.nodes:
        is_cheap = node.target in _CASTS or getattr(node.target, "is_view", False)
        if is_cheap and node.args[0] in made_of_weights:
            made_of_weights.add(node)
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
