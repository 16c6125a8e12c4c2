"""Keeping gathered weights out of what autograd saves.

[Note: saved weights]
Autograd saves the weights that backward needs, which would keep the whole model on every rank. So
while a model computes, a hook looks at each tensor that is saved. If that lies in gathered memory,
a `SavedMemory` is saved in its place, and gathers the values again when backward asks for them.
The copies that autocast makes of gathered weights are treated likewise.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.comm import callsite
from shardtensor.layout import Window
from shardtensor.tensor import transfer
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.tensor.storage import Storage

_FRAME_KEY = "shardtensor gathered"
_TO_COPY = torch.ops.aten._to_copy.default

# By the `id` of the memory that each stands for.
_handles: "weakref.WeakValueDictionary[int, SavedMemory]" = weakref.WeakValueDictionary()


class SavedMemory:
    """Stands for the memory of `buffer`, for as long as this object is alive."""

    def __init__(self, buffer: Tensor) -> None:
        memory = buffer.untyped_storage()
        self._memory, self._id = weakref.ref(memory), id(memory)
        _handles[self._id] = self

    def retire(self) -> None:
        """From now on, tensors in this memory are saved as they are."""
        if _handles.get(self._id) is self:
            del _handles[self._id]

    def stamp(self, tensor: Tensor) -> Any:
        """What `renew` needs to notice a write since `tensor` was saved. None saves it as it is."""
        raise NotImplementedError

    def renew(self, stamp: Any) -> Tensor:
        """A flat buffer with the same values in the same places."""
        raise NotImplementedError

    def version_of(self, stamp: Any) -> int:
        """Changes with any write to the values, also one that autograd does not count."""
        raise NotImplementedError


class SavedStorage(SavedMemory):
    """A storage that was gathered for one call of a torch function, or of a module."""

    def __init__(self, store: Storage, op: object, buffer: Tensor) -> None:
        super().__init__(buffer)
        self.store, self.op, self.version = store, op, store.digest.version
        self._watched: dict[int, tuple[ShardedTensor, int]] = {}
        self._again: Tensor | None = None

    def watch(self, tensor: ShardedTensor) -> None:
        """Raise in backward if `tensor` is written to before then, as autograd would."""
        self._watched[id(tensor)] = tensor, internals.write_count(tensor)

    def stamp(self, tensor: Tensor) -> Any:
        return ()

    def renew(self, stamp: Any) -> Tensor:
        if any(internals.write_count(t) != writes for t, writes in self._watched.values()):
            raise_modified(self.store.name)
        # Kept for as long as a node of the graph still refers to this object.
        if self._again is None:
            self._again = _gather(self.store, self.op)
        return self._again

    def version_of(self, stamp: Any) -> int:
        return self.store.digest.version


class _SavedCast(SavedMemory):
    def __init__(self, cast: Tensor, source: tuple[Any, ...]) -> None:
        super().__init__(cast)
        self.cast: Tensor | None = cast
        self.source, self.dtype = source, cast.dtype
        self.version = self.version_of(())

    def stamp(self, tensor: Tensor) -> Any:
        return None if internals.write_count(tensor) else ()

    def renew(self, stamp: Any) -> Tensor:
        if self.cast is None and self.version_of(()) != self.version:
            raise_modified("a weight that autocast has copied")
        cast = _unpack(self.source).to(self.dtype) if self.cast is None else self.cast
        return cast.detach().as_strided((cast.numel(),), (1,))

    def version_of(self, stamp: Any) -> int:
        return self.source[0].version_of(self.source[1])


class _CastWatch(internals.DispatchMode):
    """Autocast casts below `__torch_function__`, and a frozen weight's copy has no history."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.casts: list[_SavedCast] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is _TO_COPY and set(kwargs) <= {"dtype"} and result.dtype != args[0].dtype:
            with internals.without_torch_functions():
                if source := _substitute(args[0]):
                    self.casts.append(_SavedCast(result, source))
        return result


class NotSaving:
    """The context of [Note: saved weights].

    Hooks that are in force already stay: they are these, or those of checkpointing or offloading.
    """

    _hooks: Any = None
    _watch: _CastWatch | None = None

    def __enter__(self) -> None:
        if not (torch.is_grad_enabled() and internals.can_hook_saved_tensors()):
            return
        if internals.pack_hook() is None:
            self._hooks = torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)
            self._hooks.__enter__()
        if internals.pack_hook() is _pack and internals.is_any_autocast_on():
            self._watch = internals.dispatch_mode()
            self._is_nested = isinstance(self._watch, _CastWatch)
            if not self._is_nested:
                self._watch = _CastWatch().__enter__()
            self._first = len(self._watch.casts)

    def __exit__(self, *_: object) -> None:
        # After a KeyboardInterrupt this comes late, and other contexts may have been entered.
        if (watch := self._watch) is not None:
            for handle in watch.casts[self._first :]:
                handle.retire()
                if handle.version_of(()) == handle.version:
                    handle.cast = None
            del watch.casts[self._first :]
            if not self._is_nested and internals.dispatch_mode() is watch:
                watch.__exit__(None, None, None)
        if self._hooks is not None and internals.pack_hook() is _pack:
            self._hooks.__exit__()


def gather_once(store: Storage, op: object) -> tuple[SavedStorage, Tensor]:
    """Gather a storage, at most once in one call of a module.

    A loop that runs for another number of steps on each rank then gathers equally often on all.
    """
    frame = None if store.is_resident else callsite.module_call()
    # The frame's own dictionary drops the copies when the call ends, however it ends.
    cache = {} if frame is None else frame.f_locals.setdefault(_FRAME_KEY, {})
    if store in cache:
        store.catch_up()
    if store not in cache or cache[store][0].version != store.digest.version:
        buffer = _gather(store, op)
        cache[store] = SavedStorage(store, op, buffer), buffer
    return cache[store]


def raise_modified(name: str) -> None:
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {name}. Change it after backward, or change a copy."
    )


def _gather(store: Storage, op: object) -> Tensor:
    trainer = None if store.is_resident else store.trainer
    buffer = trainer.gather(store, op) if trainer else None
    return transfer.fetch_whole(store, op) if buffer is None else buffer


def _substitute(tensor: Tensor) -> tuple[SavedMemory, Any, Any] | None:
    if not internals.is_plain(tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return None
    memory = tensor.untyped_storage()
    handle = _handles.get(id(memory))
    if handle is None or handle._memory() is not memory or not tensor.numel():
        return None
    stamp = handle.stamp(tensor)
    place = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
    return None if stamp is None else (handle, stamp, (*place, tensor.is_conj(), tensor.is_neg()))


def _pack(tensor: Tensor) -> tuple[Any, ...]:
    if torch.compiler.is_dynamo_compiling():  # torch 2.11, when a compiled block saves a tensor
        return torch.compiler.disable(_pack)(tensor)
    with internals.without_torch_functions():
        return _substitute(tensor) or (Tensor.detach(tensor), internals.plain_write_count(tensor))


def _unpack(packed: tuple[Any, ...]) -> Tensor:
    if len(packed) == 3:
        handle, stamp, (shape, stride, offset, dtype, conj, neg) = packed
        buffer = handle.renew(stamp)
        if dtype is buffer.dtype and not (conj or neg):
            return buffer.as_strided(shape, stride, offset)
        window = Window(shape, stride, offset, dtype, conj, neg)
        return layout.lay(window, buffer, int(buffer.storage_offset()))
    # With hooks in place autograd leaves this check to them.
    tensor, writes = packed
    if (
        internals.plain_write_count(tensor)
        if type(tensor) is Tensor
        else internals.write_count(tensor)
    ) != writes:
        raise_modified(f"a {tensor.dtype} tensor of shape {list(tensor.shape)}")
    return tensor
