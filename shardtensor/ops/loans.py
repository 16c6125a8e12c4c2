"""Gathered copies for forward and backward, which are not kept from the one to the other."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout, transfer
from shardtensor.comm import callsite
from shardtensor.layout import Window
from shardtensor.storage import Storage

_FRAME_KEY = "shardtensor loans"


class Loan:
    """One version of a storage, which is gathered once more if backward turns out to need it."""

    def __init__(self, store: Storage, op: object, buffer: Tensor) -> None:
        self.store, self.op, self.version = store, op, store.version
        self.memory = weakref.ref(buffer.untyped_storage())
        self._again: Tensor | None = None

    def renew(self) -> Tensor:
        """The values, kept for as long as a node of the graph still refers to this loan."""
        if self.store.version != self.version:
            raise RuntimeError(
                f"{self.store.name} is needed for gradient computation, and has been modified by "
                "an inplace operation since forward. Change it after backward."
            )
        if self._again is None:
            self._again = transfer.fetch_whole(self.store, self.op)
        return self._again


def borrow(store: Storage, op: object) -> tuple[Loan, Tensor]:
    """Gather a storage, at most once in one call of a module.

    A loop that runs for another number of steps on each rank then gathers equally often on all.
    """
    frame = None if store.is_resident else callsite.module_call()
    # The frame's own dictionary drops the copies when the call ends, however it ends.
    cache = {} if frame is None else frame.f_locals.setdefault(_FRAME_KEY, {})
    if store not in cache or cache[store][0].version != store.version:
        buffer = transfer.fetch_whole(store, op)
        cache[store] = Loan(store, op, buffer), buffer
    return cache[store]


def not_saving(loans: Sequence[Loan]) -> contextlib.AbstractContextManager[Any]:
    """A context in which autograd saves these loans in place of their values."""
    loans = [loan for loan in loans if not loan.store.is_resident]
    if not loans or not torch.is_grad_enabled() or not internals.can_hook_saved_tensors():
        return contextlib.nullcontext()

    def pack(tensor: Tensor) -> tuple[Any, Any]:
        if type(tensor) is Tensor and tensor.layout == torch.strided:
            memory = tensor.untyped_storage()
            for loan in loans:
                if loan.memory() is memory:
                    return loan, Window.of(tensor)
        return tensor.detach(), internals.write_count(tensor)

    return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)


def _unpack(packed: tuple[Any, Any]) -> Tensor:
    saved, detail = packed
    if isinstance(saved, Loan):
        return layout.lay(detail, saved.renew())
    # With hooks in place autograd leaves this check to them.
    if internals.write_count(saved) != detail:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a {saved.dtype} tensor of shape {list(saved.shape)}."
        )
    return saved
