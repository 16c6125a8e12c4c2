"""The plain `x` of `p.data = x`, which in one process would go on sharing the memory of `p`.

[Note: former aliases]
A sharded `p` copies its part of `x` (it is "cut" from `x`), so the two no longer share memory. That
shows only after a write. If `x` is written to first, `p` has missed the write and must raise.
Torch's version counter may not see that write, as after `p.data = q.data`, so each read of `p`
compares the values. If `p` is written to first, each plain tensor on the memory of `x` becomes a
stand-in, which forwards its calls to `p`: see [Note: stand-ins] in `stand_in.py`. Usually the
script has dropped `x`, and then all this costs nothing.
"""

import functools
import gc
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from shardtensor import internals, layout, memory
from shardtensor.errors import UnsupportedError
from shardtensor.layout import Window
from shardtensor.tensor import stand_in
from shardtensor.tensor.base import FromShards, Sharded, former_placeholders, sharded
from shardtensor.tensor.storage import Role, Storage, spans_its_memory

# By source memory and offset in it: the storages that were cut from there, each with whether that
# was by `.data =`.
_cut_from: "weakref.WeakKeyDictionary[Any, dict[int, Any]]" = weakref.WeakKeyDictionary()


class _Memory:
    """Plain memory that sharded storages were cut from, or gathered into."""

    all: ClassVar["weakref.WeakKeyDictionary[Any, _Memory]"] = weakref.WeakKeyDictionary()

    def __init__(self, plain: torch.UntypedStorage) -> None:
        self._reference = weakref.ref(plain)
        # These keep the memory alive, so that a write just before it is dropped is still found.
        self.comparisons: weakref.WeakSet[_Comparison] = weakref.WeakSet()
        # The known tensors on this memory. `_searched_at` is `users()` at the last search for more.
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._searched_at = 0
        # For a gather buffer: our own tensors on it, and the storages that were gathered into it.
        self.own: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.copies: weakref.WeakKeyDictionary[Storage, _GatheredCopy] = weakref.WeakKeyDictionary()

    @staticmethod
    def of(plain: torch.UntypedStorage) -> "_Memory":
        return _Memory.all.get(plain) or _Memory.all.setdefault(plain, _Memory(plain))

    def users(self) -> int:
        return 0 if (plain := self._reference()) is None else internals.tensors_on(plain)

    def expect_new_tensors(self) -> None:
        self._searched_at = 0

    def let_go_if_unused(self, dying: int = 0) -> None:
        if self.users() <= dying:
            for comparison in list(self.comparisons):
                comparison.finish()

    def make_stand_ins(self, store: Storage, place: Window) -> None:
        """Turn the tensors that overlap `place`, where `store` lies here, into its stand-ins."""
        if not self.users():
            return
        own = len(self.own) + (not store.is_materialized)  # a deferred storage holds its source
        if self.users() > len(self.tensors) + own and self.users() != self._searched_at:
            _Memory._find_all_tensors()
        with internals.without_torch_functions():
            for tensor in list(self.tensors.values()):
                is_still_here = tensor.untyped_storage() is self._reference()
                if is_still_here and (window := Window.of(tensor)).overlaps(place):
                    within, is_trained = window.within(place), tensor.requires_grad
                    if within is not None:  # mixed precision may have gathered in another dtype
                        bits = within.conj, within.neg
                        within = Window(
                            within.shape, within.stride, within.offset, store.dtype, *bits
                        )
                    shards = functools.partial(_shards, store, within, is_trained)
                    stand_in.make_stand_in(tensor, shards)

    @staticmethod
    def _find_all_tensors() -> None:
        """Search all Python objects, since torch cannot list the tensors on a given memory."""
        with internals.without_torch_functions():
            for tensor in gc.get_objects():
                is_plain = issubclass(type(tensor), Tensor) and _is_users_tensor(tensor)
                found = _Memory.all.get(tensor.untyped_storage()) if is_plain else None
                if found is not None and id(tensor) not in found.own:
                    found.tensors[id(tensor)] = tensor
        for found in list(_Memory.all.values()):
            found._searched_at = found.users()


class _GatheredCopy:
    """Where a storage lies in a gather buffer. This object lives as long as the buffer."""

    def __init__(self, memory: _Memory, store: Storage, place: Window) -> None:
        self._memory, self._store, self._place = weakref.ref(memory), weakref.ref(store), place

    def at_write(self) -> None:
        if (found := self._memory()) is not None and (store := self._store()) is not None:
            found.make_stand_ins(store, self._place)


class _Comparison:
    """A `Storage.source_has_changed` callback that compares the storage with its plain source."""

    def __init__(self, store: Storage, source: Tensor, is_counted: Callable[[], bool]) -> None:
        self._store, self._window = weakref.ref(store), Window.of(source)
        self._plain: torch.UntypedStorage | None = source.untyped_storage()
        self._is_counted, self._has_changed = is_counted, False

    def __call__(self) -> bool:
        if (plain := self._plain) is not None:
            _Memory.of(plain).let_go_if_unused()
        return self._is_counted() or self._compare()

    def finish(self) -> None:
        self._compare()
        self._plain = None

    def _compare(self) -> bool:
        store, plain, window = self._store(), self._plain, self._window
        if store is None or plain is None or self._has_changed or not window.nested:
            return self._has_changed
        own, start = (store.private.values, 0) if store.private else (store.own_buffer, store.start)
        if own is not None and own.device == plain.device:
            with internals.outside_user_modes():
                source = layout.view_in(window, own.new_empty(0).set_(plain))
                self._has_changed = not all(
                    memory.have_same_bits(source[box], layout.view_in(piece, own, start))
                    for box, piece in layout.pieces(
                        layout.at_start(window), start, start + own.numel()
                    )
                )
        return self._has_changed


def watch(store: Storage, source: Tensor, *, has_same_values: bool = True) -> None:
    """Watch for writes to `store` and `source`, which would share memory in one process."""
    with internals.without_torch_functions():
        if isinstance(source, Sharded):
            make_stand_ins = _watch_placeholder(store, source)
        # On a single shard the two really do share memory.
        elif store.whole is None and store.is_resident and spans_its_memory(source):
            return
        else:
            make_stand_ins = _watch_plain(store, source, has_same_values)
    reference = weakref.ref(store)

    def at_write() -> None:
        if (written := reference()) is not None:
            if isinstance(written.source_has_changed, _Comparison):
                written.source_has_changed = None
            make_stand_ins(written)

    store.digest.watchers += (at_write,)
    if has_same_values:
        note_cut(store, source, is_assigned=True)


def watch_gathered(own: Sequence[Tensor], offsets: Mapping[Storage, int]) -> None:
    """Watch a gather buffer of which someone else still holds a view, as compiled code may.

    `own` are our tensors on the buffer, and `offsets` says where each storage starts in it.
    """
    found = _Memory.of(own[0].untyped_storage())
    found.own.update({id(tensor): tensor for tensor in own})
    found.expect_new_tensors()
    for store, start in offsets.items():
        place = Window.flat(start, start + store.numel, own[0].dtype)
        found.copies[store] = copy = _GatheredCopy(found, store, place)
        store.digest.watch_weakly(copy.at_write)


def note_cut(store: Storage, source: Tensor, *, is_assigned: bool = False) -> None:
    """Record where `store` was cut from, to detect parameters that `.data =` was meant to tie.

    They cannot share memory, so after a write to one of them, a read of the other raises.
    """
    with internals.without_torch_functions():
        key = source._store if isinstance(source, Sharded) else source.untyped_storage()
        offset = int(source.storage_offset())
    siblings = _cut_from.setdefault(key, {}).setdefault(offset, weakref.WeakKeyDictionary())
    siblings[store] = is_assigned
    for other in [s for s in siblings if s is not store and (is_assigned or siblings[s])]:
        for first, second in ((store, other), (other, store)):
            first.digest.watchers += (functools.partial(_mark_source_changed, weakref.ref(second)),)


def _watch_plain(store: Storage, source: Tensor, compares: bool) -> Callable[[Storage], None]:
    found, place = _Memory.of(source.untyped_storage()), _place(store, source)
    base = internals.base_of(source)  # the base lives as long as any of its views
    if id(base) not in found.tensors:
        weakref.finalize(base, found.let_go_if_unused, dying=1).atexit = False
    found.tensors[id(source)], found.tensors[id(base)] = source, base
    store.source_has_changed = _count_writes(source)
    if compares:
        store.source_has_changed = comparison = _Comparison(store, source, store.source_has_changed)
        found.comparisons.add(comparison)
    return lambda written: found.make_stand_ins(written, place)


def _watch_placeholder(store: Storage, source: Sharded) -> Callable[[Storage], None]:
    """Watch a source that has no memory yet ([Note: placeholders]), and may turn plain later."""
    writes, version = source._store.digest, source._store.digest.version
    tensor, origin, place = weakref.ref(source), weakref.ref(source._store), _place(store, source)

    def has_changed() -> bool:
        now: Any = tensor()
        is_plain = now is not None and not isinstance(now, Sharded)
        return writes.version != version or (is_plain and internals.write_count(now) > 0)

    def make_stand_ins(written: Storage) -> None:
        if (plain := former_placeholders.get(writes)) is not None:
            _Memory.of(plain).make_stand_ins(written, place)
        elif origin() is not None:
            _written_since_cut.setdefault(writes, []).append((weakref.ref(written), place))

    store.source_has_changed = has_changed
    return make_stand_ins


# By a placeholder's `Digest`: the storages that were cut from it and then written to.
_written_since_cut: "weakref.WeakKeyDictionary[Any, list[Any]]" = weakref.WeakKeyDictionary()


def note_turned_plain(placeholder: Storage, plain: torch.UntypedStorage) -> None:
    former_placeholders[placeholder.digest] = plain
    for reference, place in _written_since_cut.pop(placeholder.digest, ()):
        if (written := reference()) is not None:
            _Memory.of(plain).make_stand_ins(written, place)


def _place(store: Storage, source: Tensor) -> Window:
    start = int(source.storage_offset())
    return Window.flat(start, start + store.numel, store.dtype)


def _count_writes(plain: Tensor) -> Callable[[], bool]:
    if plain.is_inference():
        return bool
    counter = plain.detach()
    counter.data = plain.new_empty(0)  # still shares the version counter, but not the memory
    count = internals.write_count(counter)
    return lambda: internals.write_count(counter) != count


def _mark_source_changed(reference: "weakref.ref[Storage]") -> None:
    if (store := reference()) is not None and store.role is Role.PARAMETER:
        store.source_has_changed = lambda: True


def _is_users_tensor(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    is_plain = internals.is_plain(tensor) and not internals.is_transformed(tensor)
    return is_dense and is_plain and not isinstance(tensor, FromShards)


def _shards(store: Storage, window: Window | None, is_trained: bool, func: Any) -> Sharded:
    if window is None or (is_trained and stand_in.is_recorded(func)):
        _refuse(store)
    return sharded(store, window)


def _refuse(store: Storage) -> NoReturn:
    raise UnsupportedError(
        f"This plain tensor has shared its memory with {store.name}, which has been sharded and "
        "written to since. In one process it would have changed too, but it cannot follow. To keep "
        "the two apart, give the parameter a `.clone()`, as in "
        "`vector_to_parameters(vector.clone(), ...)`. To tie them, use the parameter itself."
    )
