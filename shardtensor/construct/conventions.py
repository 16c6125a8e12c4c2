"""What the modules of transformers and torch need in order to treat sharded weights rightly."""

import torch
from torch import Tensor, nn

from shardtensor.comm import world
from shardtensor.comm.agreement import ALONE, agree
from shardtensor.construct import padding
from shardtensor.tensor import scope
from shardtensor.tensor.base import behind
from shardtensor.tensor.sharded_tensor import ShardedTensor


class NeedsAllRanks:
    """True while a forward pass of the model that has this parameter needs every rank."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter

    def __bool__(self) -> bool:
        # The compiler reads the same attribute, and would take the model for one of FSDP's.
        if torch.compiler.is_compiling() or not isinstance(self.parameter, ShardedTensor):
            return False
        store = self.parameter._store
        if len(store.sharding.ranks) != world.size() or store.is_resident:
            return False
        # `generate` asks this once, and one rank may be generating alone.
        channel = store.sharding.channel(is_for_reading=True)
        if scope.is_computing():
            return channel.before_meeting is not None or torch.is_grad_enabled()
        return agree(channel, "generate with", [store], written=(), is_read=True) is not ALONE


def announce(model: nn.Module) -> None:
    """Make `generate` keep stepping until all ranks have finished, and encoders pad with zeros."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            padding.install_hook()
        if hasattr(type(module), "generate"):
            parameters = map(behind, module.parameters())
            cut = [p for p in parameters if isinstance(p, ShardedTensor) and p.shape]
            if cut:
                # The smallest, since it stays alive here even if the model drops it.
                smallest = min(cut, key=lambda parameter: parameter._window.numel)
                vars(module)["_is_fsdp_managed_module"] = NeedsAllRanks(smallest)


def retract(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("_is_fsdp_managed_module"), NeedsAllRanks):
            del vars(module)["_is_fsdp_managed_module"]
