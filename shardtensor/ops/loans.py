"""Gathered copies for forward and backward, which are not kept from the one to the other."""

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout, transfer
from shardtensor.comm import callsite
from shardtensor.layout import Window
from shardtensor.storage import Storage
from shardtensor.tensor import ShardedTensor

_FRAME_KEY = "shardtensor loans"

# By the `id` of the memory that was lent.
_loans: "weakref.WeakValueDictionary[int, Loan]" = weakref.WeakValueDictionary()


class Loan:
    """Gathered memory. Autograd saves the loan in its place, and asks for it again in backward."""

    def __init__(self, buffer: Tensor) -> None:
        memory = buffer.untyped_storage()
        self._memory = weakref.ref(memory)
        self._watched: dict[int, tuple[ShardedTensor, int]] = {}
        _loans[id(memory)] = self

    def watch(self, tensor: ShardedTensor) -> None:
        """Raise in backward if `tensor` is written to before then, as autograd would."""
        self._watched[id(tensor)] = tensor, internals.write_count(tensor)

    def check(self) -> None:
        for tensor, writes in self._watched.values():
            if internals.write_count(tensor) != writes:
                _raise_modified(tensor._store.name)

    def renew(self) -> Tensor:
        """A buffer with the layout of the one that was lent."""
        raise NotImplementedError


class StorageLoan(Loan):
    def __init__(self, store: Storage, op: object, buffer: Tensor) -> None:
        super().__init__(buffer)
        self.store, self.op, self.version = store, op, store.version
        self._again: Tensor | None = None

    def renew(self) -> Tensor:
        # Kept for as long as a node of the graph still refers to this loan.
        if self._again is None:
            self._again = transfer.fetch_whole(self.store, self.op)
        return self._again


def borrow(store: Storage, op: object) -> tuple[StorageLoan, Tensor]:
    """Gather a storage, at most once in one call of a module.

    A loop that runs for another number of steps on each rank then gathers equally often on all.
    """
    frame = None if store.is_resident else callsite.module_call()
    # The frame's own dictionary drops the copies when the call ends, however it ends.
    cache = {} if frame is None else frame.f_locals.setdefault(_FRAME_KEY, {})
    if store not in cache or cache[store][0].version != store.version:
        buffer = transfer.fetch_whole(store, op)
        cache[store] = StorageLoan(store, op, buffer), buffer
    return cache[store]


def not_saving() -> contextlib.AbstractContextManager[Any]:
    """A context in which autograd saves loans in place of their values.

    Hooks that are in force already stay: they are these, or those of checkpointing or offloading.
    """
    if torch.is_grad_enabled() and internals.can_hook_saved_tensors():
        return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)
    return contextlib.nullcontext()


def _pack(tensor: Tensor) -> tuple[Any, Any]:
    if type(tensor) is Tensor and tensor.layout == torch.strided:
        memory = tensor.untyped_storage()
        loan = _loans.get(id(memory))
        if loan is not None and loan._memory() is memory:
            return loan, Window.of(tensor)
    return tensor.detach(), internals.write_count(tensor)


def _unpack(packed: tuple[Any, Any]) -> Tensor:
    saved, detail = packed
    if isinstance(saved, Loan):
        saved.check()
        return layout.lay(detail, saved.renew())
    # With hooks in place autograd leaves this check to them.
    if internals.write_count(saved) != detail:
        _raise_modified(f"a {saved.dtype} tensor of shape {list(saved.shape)}")
    return saved


def _raise_modified(name: str) -> None:
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {name}. Change it after backward, or change a copy."
    )
