"""Views of gathered weights that outlive the call that made them.

[Note: kept views]
A module may keep a view of its weight, to log it or as a cache. A custom autograd function may keep
one on its `ctx`, where no saved-tensor hook sees it. Between calls such a view gives up the
gathered memory and forwards operations to the sharded weight: see [Note: stand-ins] in
`tensor/stand_in.py`. It gets memory again whenever its module's weights are unsharded. A view holds
on to its old memory only if the model still computes with it, or if something may have stored its
address.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from shardtensor import internals
from shardtensor.layout import Window
from shardtensor.tensor import stand_in
from shardtensor.tensor.base import Sharded, Unsharded, sharded
from shardtensor.tensor.storage import Storage
from shardtensor.training import copies, watched
from shardtensor.training.copies import Place, WholeCopy
from shardtensor.training.watched import WatchedView

_DEPTH = 3


class _KeptView:
    """The record of one view. It refers to the view weakly, since a stand-in refers to it."""

    def __init__(self, view: Tensor, copy: WholeCopy, *, keeps_memory: bool) -> None:
        self.view, self.store, self.place = weakref.ref(view), copy.store, copy.place_of(view)
        self.keeps_memory, self.version = keeps_memory, copy.store.digest.version
        base = internals.base_of(view)
        owners = (owner for plain, owner in copy.given if plain is base)
        self._trained = next(owners, None) if view.requires_grad else None

    def shards(self, func: Any) -> Sharded:
        place, trained = self.place, self._trained
        if trained is not None and trained._store is self.store and stand_in.is_recorded(func):
            return trained.as_strided(place.shape, place.stride, place.offset)  # type: ignore[return-value]
        return sharded(self.store, Window(*place))

    def stand_in(self) -> None:
        if (view := self.view()) is not None:
            stand_in.make_stand_in(view, self.shards)

    def stand_in_after_a_write(self) -> None:
        self.store.digest.watch_weakly(self.stand_in)


class KeptViews:
    """The kept views of one unit (one module's weights). Use it under `outside_user_modes`."""

    def __init__(self) -> None:
        self.kept: list[_KeptView] = []

    def release(self, copy: WholeCopy, call: "CallEnd") -> list[Tensor]:
        """At a reshard, take the views off `copy`.

        Returns the bases of those that gave up memory.
        """
        alive = (reference() for reference in copy.views)
        views: dict[int, Tensor] = {id(v): v for v in alive if isinstance(v, WatchedView)}
        bases = [base for view in views.values() if (base := internals.base_of(view)) is not view]
        views.update({id(base): base for base in bases if not isinstance(base, Unsharded)})
        released = []
        for view in views.values():
            view.__class__ = Tensor
            if copy.is_on_shards or not view.numel() or copies.marked(view) is not copy:
                continue
            is_used = internals.references_in_torch(view) > sum(base is view for base in bases)
            is_used = is_used or id(view) in call.outputs
            keeps_memory = is_used or call.may_know_address_of(view)
            self.kept.append(kept := _KeptView(view, copy, keeps_memory=keeps_memory))
            if is_used:  # the model goes on to compute with it
                kept.stand_in_after_a_write()
            else:
                kept.stand_in()
            if not keeps_memory:
                released.append(internals.base_of(view))
                internals.set_plain_data(view, copy.buffer.new_empty(0, dtype=view.dtype))
        return released

    def restore(self, copy_of: Callable[[Storage], WholeCopy | None]) -> None:
        """At an unshard, give the views values again, unless their storage has left the unit."""
        all_kept, self.kept = self.kept, []
        for kept in all_kept:
            if (view := kept.view()) is not None and (copy := copy_of(kept.store)) is not None:
                stand_in.make_plain(view)
                values = copy.view(kept.place)
                if not kept.keeps_memory:
                    internals.set_plain_data(view, values)
                    copy.track(view, sharded(kept.store, Window(*kept.place)))
                    watched.watch_view(view, copy)
                    continue
                if kept.version != kept.store.digest.version:
                    _copy_expanded(internals.get_plain_data(view), values, kept.place)
                    kept.version = kept.store.digest.version
                kept.stand_in_after_a_write()
                self.kept.append(kept)


class CallEnd:
    """What a forward leaves behind: its outputs, and its autograd nodes from number `first` on."""

    def __init__(self, outputs: Callable[[], Sequence[Tensor]] = tuple, first: int = 0) -> None:
        self._outputs, self._first = outputs, first

    @functools.cached_property
    def outputs(self) -> dict[int, Tensor]:
        return {id(output): output for output in self._outputs()}

    def may_know_address_of(self, view: Tensor) -> bool:
        """Whether something may have stored the view's `data_ptr()` for later use.

        Most kernels ask for the address at each launch. A custom function that stores it is assumed
        to put it on its `ctx`, beside the view.
        """
        if not vars(view).pop(watched.ADDRESS_WAS_TAKEN, False):
            return False
        if (beside := self._on_contexts.get(id(view))) is None:
            return not internals.in_backward()
        memory = view.untyped_storage()
        addresses = (v.value if isinstance(v, ctypes.c_void_p) else v for v in beside)
        return any(
            isinstance(address, int) and 0 <= address - memory.data_ptr() < memory.nbytes()
            for address in addresses
        )

    @functools.cached_property
    def _on_contexts(self) -> dict[int, list[Any]]:
        """For each tensor on a custom function's `ctx` in the call, all values on that `ctx`."""
        found = {}
        for node in _functions(self.outputs.values(), self._first):
            values = list(_attributes(vars(node), _DEPTH))
            found.update({id(value): values for value in values if isinstance(value, Tensor)})
        return found


def _copy_expanded(target: Tensor, source: Tensor, place: Place) -> None:
    """Copy each element once. Torch refuses to write to an expanded view, which repeats them."""
    once = tuple(slice(None) if step else slice(1) for step in place.stride)
    target[once].copy_(source[once])


def _functions(outputs: Iterable[Tensor], first: int) -> Iterator[Any]:
    nodes: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while nodes:
        node = nodes.pop()
        if node not in seen and first <= internals.graph_position(node) < internals.EARLY:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if isinstance(node, BackwardCFunction):
                yield node


def _attributes(value: Any, depth: int) -> Iterator[Any]:
    """The values in nested dicts, lists and tuples. Other objects may be shared, so are opaque."""
    if not isinstance(value, dict | list | tuple):
        yield value
    elif depth:
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _attributes(entry, depth - 1)
