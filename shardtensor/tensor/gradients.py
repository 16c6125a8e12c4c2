"""The layout of a sharded tensor's gradient. `layout.py` explains windows and cuts."""

import functools

import torch
from torch import Tensor

from shardtensor import layout
from shardtensor.layout import Cuts, Window
from shardtensor.tensor import digest
from shardtensor.tensor.base import Sharded, first_tensor_on
from shardtensor.tensor.storage import Role, Storage

# An attribute that marks a plain parameter or buffer as different on each rank. Such a tensor is
# never sharded or averaged.
RANKS_OWN = "_is_ranks_own"
_GRADIENT = digest.of_text("gradient")


def is_ranks_own(tensor: Tensor) -> bool:
    return RANKS_OWN in vars(tensor)


@functools.lru_cache(maxsize=8192)
def layout_for(window: Window, cuts: Cuts, dtype: torch.dtype) -> tuple[Window, Cuts]:
    """Return the window and cuts of a tensor's gradient, given its storage's cuts and dtype."""
    result = layout.compact(window, window.dtype)
    scaled = layout.rescale(cuts, dtype.itemsize, window.dtype.itemsize)
    if scaled is not None and window.nested:
        return result, layout.compact_cuts(window, scaled)
    return result, layout.row_cuts(result, cuts.shards)


def allocate(store: Storage, window: Window, *, is_numbered: bool = True) -> Sharded:
    """Return an unwritten gradient for `window` on `store`, sharded like that tensor."""
    blank, own = store.gradient_template, store.digest
    if blank is None or blank[0] is not window:
        result, cuts = layout_for(window, store.cuts, store.dtype)
        first = Storage(store.sharding, cuts, window.dtype, store.device, 0, is_numbered=False)
        first.role, blank = Role.GRADIENT, (window, result, first)
        store.gradient_template = blank
    gradient = blank[2].with_identity(hash((own.lineage, _GRADIENT, window.key, own.twin)))
    gradient.sharding, gradient.label = store.sharding, store.label
    gradient.is_under_ddp = store.is_under_ddp
    if is_numbered and gradient.queue is not None:
        gradient.queue.admit(gradient)
    return first_tensor_on(gradient, blank[1])


def flatten(gradient: Tensor, window: Window, *, copies: bool = False) -> Tensor:
    """Flatten a whole gradient into the memory order of the dense `window`."""
    if window.dtype.is_complex or gradient.is_neg():
        gradient = gradient.resolve_conj().resolve_neg()
    if gradient.stride() != window.stride:
        gradient = gradient.new_empty_strided(window.shape, window.stride).copy_(gradient)
    elif copies:
        return torch.as_strided_copy(gradient, (window.numel,), (1,))
    return gradient if len(window.shape) == 1 else gradient.as_strided((window.numel,), (1,))
