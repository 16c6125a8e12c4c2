"""What this rank holds of a plain tensor, a ShardedTensor or a DTensor, as a set of boxes.

A box is a rectangular block of the whole tensor, which torch's checkpoints call a chunk. Torch
assumes that a DTensor's local tensor is one box. Under FSDP2 over tensor parallelism it may be
several, so the boxes come from `local_boxes`.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import ChunkStorageMetadata
from torch.distributed.tensor import DTensor

from shardtensor import internals, layout
from shardtensor.comm import world
from shardtensor.comm.channel import meetings_among
from shardtensor.construct.placements import is_distributed, local_boxes, mesh_of
from shardtensor.tensor import chunks, digest, private
from shardtensor.tensor.sharded_tensor import ShardedTensor


@dataclasses.dataclass
class Parts:
    shape: torch.Size
    dtype: torch.dtype
    # Plain views of the local memory, by their offsets in the whole tensor.
    boxes: dict[torch.Size, Tensor]

    def chunks(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(offsets, box.shape) for offsets, box in self.boxes.items()]

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        return chunks.write_items_for(key, self.chunks(), self.shape, self.dtype)


def is_dense(value: Any) -> bool:
    """Whether a value is saved in boxes. Others, such as sparse tensors, are saved as objects."""
    if not isinstance(value, Tensor) or is_distributed(value):
        return is_distributed(value)
    is_strided = value.layout == torch.strided and not (value.is_quantized or value.is_nested)
    return is_strided and internals.is_plain(value)


def whole(tensor: Any) -> Tensor:
    return (tensor.full_tensor() if is_distributed(tensor) else tensor).detach()


def to_write(name: str, tensor: Tensor) -> Parts:
    """The boxes of `tensor` that this rank saves. It must be in the mesh. Replicas save none."""
    if not tensor.numel():  # an empty tensor still needs an entry
        entry = {torch.Size([0] * tensor.dim()): torch.empty(tensor.shape, dtype=tensor.dtype)}
        return Parts(
            tensor.shape, tensor.dtype, entry if mesh_of(tensor)[0] == world.rank() else {}
        )
    is_replica = isinstance(tensor, ShardedTensor) and not tensor._store.sharding.holds_first_copy
    if isinstance(tensor, DTensor):
        places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=True)
        is_replica = any(at for placement, at in places if placement.is_replicate())
    return Parts(tensor.shape, tensor.dtype, {}) if is_replica else _of(name, tensor)


def to_fill(name: str, tensor: Tensor) -> Parts:
    """The boxes of `tensor` for a load to fill.

    If the load covers a lazy tensor, its pending initialisation is dropped without running.
    """
    if isinstance(tensor, ShardedTensor):
        store, window = tensor._store, tensor._window
        # Add the load to the digest, the hash of a storage's writes that the ranks compare. The
        # same name has other values in other checkpoints, so also hash how often the ranks have
        # synchronised, which tells this load from the others.
        which = hash((digest.of_text(name), meetings_among(range(world.size()))))
        private.before_loading(store, window)
        store.record("loading a checkpoint", window, which, replaces=True)
        if store.whole is not None:
            tensor = layout.view_in(window, store.whole)
    found = _of(name, tensor)
    found.boxes = {
        at: box[layout.without_repeats(box)] if 0 in box.stride() else box
        for at, box in found.boxes.items()
    }
    return found


def check(name: str, tensor: Tensor) -> None:
    """Raise if a tensor has a layout that cannot be filled."""
    if isinstance(tensor, DTensor):
        local_boxes(name, tensor)


def _of(name: str, tensor: Tensor) -> Parts:
    with internals.outside_user_modes():
        if isinstance(tensor, ShardedTensor):
            boxes = [(box, tensor._store.view(window)) for box, window in chunks.pieces(tensor)]
        elif isinstance(tensor, DTensor):
            local = tensor.to_local()
            boxes = [(box, local[place]) for box, place in local_boxes(name, tensor)]
        else:
            boxes = [(tuple(slice(0, size) for size in tensor.shape), tensor)]
        views = {torch.Size(span.start for span in box): view.detach() for box, view in boxes}
        return Parts(tensor.shape, tensor.dtype, views)
