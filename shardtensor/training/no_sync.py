"""`no_sync()`: leaving gradients where they are held. See [Note: held gradients]."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from shardtensor.construct.arguments import require_module
from shardtensor.tensor import gradients
from shardtensor.tensor.sharded_tensor import ShardedTensor, behind
from shardtensor.tensor.storage import Storage

# The parameters inside `no_sync()`, by their `id`.
unsynced: dict[int, ShardedTensor] = {}


@contextlib.contextmanager
def no_sync(module: nn.Module) -> Iterator[None]:
    """Keep the gradients of backward passes on each rank, whole, until one that runs outside.

    This trades memory for communication. Reading a `.grad` earlier averages it at that point.
    """
    require_module(module, "no_sync")
    parameters = (p for p in map(behind, module.parameters()) if isinstance(p, ShardedTensor))
    added = {id(p): p for p in parameters if id(p) not in unsynced}
    for parameter in added.values():
        if parameter._store.trainer is None:
            parameter._store.trainer_ref = weakref.ref(_UNWRAPPED)
    unsynced.update(added)
    try:
        yield
    finally:
        for key in added:
            del unsynced[key]


def keep_for_later(parameter: Tensor, gradient: Storage) -> bool:
    """Under `no_sync()`, give a held gradient memory of its own: the user may change theirs."""
    held = gradient.pending_work
    if id(parameter) not in unsynced or not isinstance(held, gradients.HeldGradient):
        return False
    assert held.whole is not None
    held.whole = held.whole.to(gradient.dtype, copy=True)
    return True


class _Unwrapped:
    """The `storage.Trainer` of a parameter that is in no unit."""

    compute_dtype, casts_inputs = None, False

    def gather(self, store: Storage, op: object) -> None:
        return None

    def on_gradient_held(self, parameter: Any, gradient: Storage) -> bool:
        if is_kept := keep_for_later(parameter, gradient):
            gradients.run_post_accumulate_hooks(parameter)
        return is_kept


_UNWRAPPED: Any = _Unwrapped()
