"""The state of a whole model, in any layout and over all stages, as seen from the first rank."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from shardtensor.checkpoint import together
from shardtensor.comm import transport, world
from shardtensor.comm.channel import channel_of
from shardtensor.comm.world import Ranks
from shardtensor.construct.host_copies import HostCopies
from shardtensor.construct.names import plain_name
from shardtensor.construct.placements import mesh_of
from shardtensor.errors import CheckpointError
from shardtensor.interop.hf import weight_folder
from shardtensor.tensor.quantised import is_wrapper

_ACTION = "save the model"
_CPU = torch.device("cpu")


class WholeState:
    """All ranks make one, and fetch the same names in the same order."""

    def __init__(self, stages: list[nn.Module], quantizer: Any = None) -> None:
        self.own: dict[str, Tensor] = {
            plain_name(stage, key): value
            for stage in stages
            for key, value in stage.state_dict(keep_vars=True).items()
        }
        # What the files' headers must say, to put quantised weights together again.
        self.header = self._take_apart(quantizer)
        facts = {
            name: (t.shape, t.dtype, isinstance(t, nn.Parameter), mesh_of(t))
            for name, t in self.own.items()
            if world.rank() in mesh_of(t)
        }
        # For each name, those of the first rank that has it.
        self._facts = together.merge(_ACTION, facts, lambda low, high: low | high | low)
        if any(f[2] and len(f[3]) < world.size() for f in self._facts.values()):
            self._require_equal_copies()

    def blanks(self, dtype: torch.dtype | None) -> dict[str, Tensor]:
        return {name: weight_folder.blank(f[0], f[1], dtype) for name, f in self._facts.items()}

    def is_parameter(self, name: str) -> bool:
        return self._facts[name][2]

    def fetch(self, name: str, dtype: torch.dtype | None) -> Any:
        """The tensor in the first rank's host memory, and None elsewhere."""
        shape, own_dtype, _, mesh = self._facts[name]
        dtype = weight_folder.blank(shape, own_dtype, dtype).dtype
        whole = None
        if world.rank() in mesh:
            whole = HostCopies(mesh[0], "save_pretrained()").of(self.own[name].detach().to(dtype))
        if mesh[0] == 0:
            return whole
        if world.rank() == 0:
            whole = torch.empty(shape, dtype=dtype, device=_CPU)
        return _relay(name, mesh, whole)

    def _take_apart(self, quantizer: Any) -> dict[str, str]:
        """Put a tensor subclass's parts in its place, under the names that its library reads."""
        wrappers = {name: tensor for name, tensor in self.own.items() if is_wrapper(tensor)}
        if quantizer is None or not wrappers:
            return {}
        # The library takes no other subclass, and only lists the other tensors.
        listed = dict.fromkeys(self.own, torch.empty(0)) | wrappers
        with torch.no_grad():
            parts, header = quantizer.get_state_dict_and_metadata(
                SimpleNamespace(state_dict=listed.copy)
            )
        self.own = {name: self.own.get(name, part) for name, part in parts.items()}
        return header

    def _require_equal_copies(self) -> None:
        from shardtensor.checkpoint import copies, parts

        with together.on_all_ranks(_ACTION, "Nothing has been written."):
            entries = {
                name: copies.Entry((), parts.to_write(name, t), copies.label_of(mesh_of(t)))
                for name, t in self.own.items()
                if isinstance(t, nn.Parameter) and world.rank() in mesh_of(t)
            }
        for name in sorted(copies.share_out(entries)[1]):
            raise CheckpointError(
                f"The ranks have different values of {name}, and a saved model has one. Give each "
                "its name in the whole model, or use shardtensor.save(), which keeps them all."
            )


def _relay(name: str, mesh: Ranks, whole: Tensor | None) -> Tensor | None:
    """Send a tensor from the first rank of its mesh to the first of the world."""
    is_taker, channel = world.rank() == 0, channel_of(range(world.size()))
    together.meet(f"save {name}")
    parcels = [] if whole is None else [(mesh[0] if is_taker else 0, whole.contiguous())]
    sends, receives = ([], parcels) if is_taker else (parcels, [])
    transport.swap(channel, _CPU, sends, receives, lambda: f"save {name}")()
    return whole if is_taker else None
