"""The `torch.distributed.checkpoint` protocol, with this rank's pieces of a tensor as chunks."""

import threading
from typing import Any

import torch
from torch import Tensor

from shardtensor.comm.agreement import agree
from shardtensor.errors import UnsupportedError
from shardtensor.layout import Piece
from shardtensor.tensor import private
from shardtensor.tensor.base import Sharded


def write_items(tensor: Sharded, key: str) -> list[Any]:
    store = tensor._store
    # Compare the ranks' writes only on the main thread. A background save's message could be paired
    # with one from another rank's training loop.
    if store.sharding.index is not None and threading.current_thread() is threading.main_thread():
        store.materialize()
        agree(store.sharding.channel(), "save", [store], can_wait=True)
    return write_items_for(key, list(map(_chunk, pieces(tensor))), tensor.shape, tensor.dtype)


def write_items_for(key: str, own: list[Any], shape: torch.Size, dtype: torch.dtype) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    return [
        WriteItem(
            MetadataIndex(key, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, TensorProperties(dtype), shape),
        )
        for chunk in own
    ]


def chunks(tensor: Sharded) -> list[Any]:
    """List this rank's chunks, and record a write: only a load asks for this list."""
    private.before_loading(tensor._store, tensor._window)
    tensor._store.record("loading a checkpoint", tensor._window, 0)
    return list(map(_chunk, pieces(tensor)))


def chunk_at(tensor: Sharded, index: Any) -> Tensor:
    piece = next(
        p for p in pieces(tensor) if index.offset is None or _chunk(p).offsets == index.offset
    )
    return tensor._store.view(piece.window)


def pieces(tensor: Sharded) -> tuple[Piece, ...]:
    store, window = tensor._store, tensor._window
    if store.sharding.index is None:
        return ()
    if not window.numel or (
        store.is_resident and not window.nested
    ):  # an empty tensor needs an entry in the checkpoint too
        return (Piece(tuple(slice(0, size) for size in window.shape), window),)
    if not window.nested or window.dtype.itemsize != store.dtype.itemsize:
        raise UnsupportedError(
            f"This view of {store.name} repeats or splits elements, so it has no chunks for a "
            "checkpoint. Put its `.clone()` in the state dict."
        )
    return store.pieces(window)


def _chunk(piece: Piece) -> Any:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return ChunkStorageMetadata(torch.Size(span.start for span in piece.box), piece.window.shape)
