"""Bringing a model's state to rank 0 a tensor at a time, from any layout and all stages."""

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
    """A model's state dict on all ranks. All must make one, and fetch names in the same order."""

    def __init__(self, stages: list[nn.Module], quantizer: Any = None) -> None:
        self.own: dict[str, Tensor] = {
            plain_name(stage, key): value
            for stage in stages
            for key, value in stage.state_dict(keep_vars=True).items()
        }
        # The safetensors metadata that is needed to rebuild quantised weights.
        self.header = self._take_apart(quantizer)
        facts = {
            name: (t.shape, t.dtype, isinstance(t, nn.Parameter), mesh_of(t))
            for name, t in self.own.items()
            if world.rank() in mesh_of(t)
        }
        # For each name, the facts from the first rank that has it.
        self._facts = together.merge(_ACTION, facts, lambda low, high: low | high | low)
        if any(f[2] and len(f[3]) < world.size() for f in self._facts.values()):
            self._require_equal_copies()

    def blanks(self, dtype: torch.dtype | None) -> dict[str, Tensor]:
        return {name: weight_folder.blank(f[0], f[1], dtype) for name, f in self._facts.items()}

    def is_parameter(self, name: str) -> bool:
        return self._facts[name][2]

    def fetch(self, name: str, dtype: torch.dtype | None) -> Any:
        """The whole tensor in rank 0's host memory. Other ranks get None."""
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
        """Replace quantised tensor subclasses by their inner tensors, named as their library does.

        Returns the metadata for the files' headers.
        """
        wrappers = {name: tensor for name, tensor in self.own.items() if is_wrapper(tensor)}
        if quantizer is None or not wrappers:
            return {}
        # The library rejects other subclasses, and only lists the names of plain tensors, so an
        # empty tensor can replace each of the others.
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
    """Send a tensor from the first rank of its mesh to global rank 0."""
    is_receiver, channel = world.rank() == 0, channel_of(range(world.size()))
    together.meet(f"save {name}")
    messages = [] if whole is None else [(mesh[0] if is_receiver else 0, whole.contiguous())]
    sends, receives = ([], messages) if is_receiver else (messages, [])
    transport.swap(channel, _CPU, sends, receives, lambda: f"save {name}")()
    return whole if is_receiver else None
