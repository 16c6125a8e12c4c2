"""Refusing modules that run outside Python, where nothing could gather their weights."""

import torch
from torch import nn

from shardtensor.comm.recording import GRAPH_REMEDY
from shardtensor.errors import UnsupportedError
from shardtensor.tensor.gradients import is_ranks_own

# The modules that define a `make_graphed_callables`, whose result replaces a module's `forward`.
_GRAPHING = ("torch.cuda.graphs", "torch.xpu.graphs", "transformer_engine.pytorch.graph")


def require_eager(model: nn.Module) -> None:
    for path, module in model.named_modules():
        is_scripted = isinstance(module, getattr(torch.jit, "ScriptModule", ()))
        is_graphed = getattr(vars(module).get("forward"), "__module__", None) in _GRAPHING
        if (is_scripted or is_graphed) and not all(map(is_ranks_own, module.parameters())):
            name = path or f"This {type(module).__name__}"
            raise UnsupportedError(
                f"{name} is a TorchScript module, which cannot be sharded. Leave torch.jit.script "
                "and torch.jit.trace out, and use torch.compile on each block. If it is "
                "frozen, pass its parameters in ignored_params."
                if is_scripted
                else f"{name} has been through make_graphed_callables. {GRAPH_REMEDY}"
            )
