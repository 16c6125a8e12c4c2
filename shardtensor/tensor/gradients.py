"""How a sharded tensor's gradient is laid out."""

import functools

import torch
from torch import Tensor

from shardtensor import layout
from shardtensor.layout import Cuts, Window
from shardtensor.tensor import digest
from shardtensor.tensor.base import Sharded, sharded
from shardtensor.tensor.storage import Role, Storage

# Marks a plain parameter or buffer that differs by rank, and that we leave alone.
RANKS_OWN = "_is_ranks_own"
_GRADIENT = digest.of_text("gradient")


def is_ranks_own(tensor: Tensor) -> bool:
    return RANKS_OWN in vars(tensor)


@functools.lru_cache(maxsize=8192)
def layout_for(window: Window, cuts: Cuts, dtype: torch.dtype) -> tuple[Window, Cuts]:
    """How the gradient of a window on a storage with these cuts and this dtype is laid out."""
    result = layout.compact(window, window.dtype)
    scaled = layout.rescale(cuts, dtype.itemsize, window.dtype.itemsize)
    if scaled is not None and window.nested:
        return result, layout.compact_cuts(window, scaled)
    return result, layout.row_cuts(result, cuts.shards)


def allocate(store: Storage, window: Window, *, is_numbered: bool = True) -> Sharded:
    """An unwritten gradient for a window, with the same owners."""
    result, cuts = layout_for(window, store.cuts, store.dtype)
    origin = hash((store.digest.lineage, _GRADIENT, window.key, store.digest.twin))
    gradient = Storage(
        store.sharding, cuts, window.dtype, store.device, origin, is_numbered=is_numbered
    )
    gradient.is_under_ddp = store.is_under_ddp
    gradient.label, gradient.role = store.label, Role.GRADIENT
    return sharded(gradient, result)


def flatten(gradient: Tensor, window: Window) -> Tensor:
    """A whole gradient in the memory order of the dense `window`."""
    if window.dtype.is_complex or gradient.is_neg():
        gradient = gradient.resolve_conj().resolve_neg()
    if gradient.stride() != window.stride:
        gradient = gradient.new_empty_strided(window.shape, window.stride).copy_(gradient)
    return gradient if len(window.shape) == 1 else gradient.as_strided((window.numel,), (1,))
