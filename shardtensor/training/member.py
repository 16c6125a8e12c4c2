"""One parameter of a wrapped unit: its sharded tensor, and the unsharded one that stands in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardtensor import internals, layout
from shardtensor.errors import UnsupportedError
from shardtensor.tensor import digest
from shardtensor.tensor.assign import give_values
from shardtensor.tensor.base import Sharded, plain_class
from shardtensor.tensor.storage import Storage
from shardtensor.training import copies, rounding, watched
from shardtensor.training.autograd.link import link
from shardtensor.training.copies import WholeCopy
from shardtensor.training.unsharded import (
    ReshardedParameter,
    RoundedParameter,
    Slot,
    UnshardedParameter,
    WatchedParameter,
    class_like,
)

_write_count = internals.plain_write_count


class Member:
    """See [Note: unsharded parameters]. Its unit calls it `outside_user_modes`."""

    def __init__(self, parameter: Sharded) -> None:
        self.parameter, self.number = parameter, 0
        self._resharded_class = class_like(ReshardedParameter, plain_class(parameter))
        unsharded = internals.make_subclass(self._resharded_class, parameter._store.allocate(0))
        unsharded.__dict__, unsharded.sharded, unsharded.member = vars(parameter), parameter, None
        self.unsharded: Any = unsharded
        # The other places that forward has put the unsharded parameter in.
        self.assigned: list[tuple[Any, str]] = []
        # Autograd's count of writes when the unsharded parameter last had memory.
        self._writes = 0
        self._form: tuple[Any, ...] = ()
        # In torch 2.11 a node dies with its tensor, which `get_gradient_edge` drops too early.
        self._last_alias: Tensor | None = None

    def describe(self, slots: list[Slot], copy: WholeCopy) -> None:
        """Take note of how the parameter lies now, and of the copy that it is gathered into."""
        form = self.parameter.shape, copy.dtype, copy.store.dtype, copy.device, copy.store.device
        if form != self._form:  # its history would keep autograd's record of the old one
            self._form = form
            self.unsharded.detach_()
        self.store, self.window, self.copy = copy.store, self.parameter._window, copy
        self.cuts, self.sharding = self.store.cuts, self.store.sharding
        self.is_gathered = self.store.whole is not None
        self.compute_dtype = None if copy.dtype is self.store.dtype else copy.dtype
        self._usual_copy, self._nothing = copy, torch.empty(0, dtype=copy.dtype, device=copy.device)
        self.entries: list[tuple[Any, str]] = [(slot.table, slot.name) for slot in slots]
        watched = RoundedParameter if copy.is_rounded else WatchedParameter
        is_always_watched = copy.is_rounded or any(isinstance(s.owner, nn.RNNBase) for s in slots)
        kinds = watched if is_always_watched else UnshardedParameter, watched
        self._classes = [class_like(kind, plain_class(self.parameter)) for kind in kinds]

    def unshard(self) -> None:
        unsharded = self.unsharded
        if _write_count(unsharded) != self._writes:
            self._writes = _write_count(unsharded)
            raise UnsupportedError(
                f"A view of {self.store.name} from an earlier forward was written to after that "
                "call, when it no longer shared the parameter's memory. Write to the parameter."
            )
        unsharded.__class__, unsharded.member = self._classes[0], self
        internals.set_plain_data(unsharded, self.copy.lay(self.window))
        self.copy.give(unsharded, self.parameter)
        for table, name in self.entries:
            table[name] = unsharded

    def watch(self) -> None:
        """See [Note: watched weights]."""
        self.unsharded.__class__ = self._classes[1]

    def reshard(self) -> None:
        unsharded = self.unsharded
        if unsharded.member is None:
            return
        for table, name in self.entries + self.assigned if self.assigned else self.entries:
            if table.get(name) is unsharded:
                table[name] = self.parameter
        # Someone else's saved-tensor hooks, or a view, may still read it without asking us.
        if not internals.references_in_torch(unsharded):
            internals.set_plain_data(unsharded, self._nothing)
        unsharded.__class__, unsharded.member = self._resharded_class, None
        self.copy, self.assigned, self._writes = self._usual_copy, [], _write_count(unsharded)
        self._last_alias = None

    def follow(self, values_of: Callable[[Storage], Tensor]) -> None:
        """Show what has been written or assigned to the sharded parameter."""
        store, unit = self.parameter._store, self.copy.unit
        if (copy := unit.copies.get(store)) is None:
            dtype = self.compute_dtype if store.dtype.is_floating_point else None
            copy = unit.add_copy(store, values_of(store).to(self.copy.device, dtype or store.dtype))
        elif not copy.is_current:
            copy.renew(values_of(store))
        self.copy.take_back(self.unsharded)
        internals.set_plain_data(self.unsharded, copy.lay(self.parameter._window))
        self.copy = copy
        copy.give(self.unsharded, self.parameter)
        unit.note_write(store, is_counted=True)

    # What the unsharded parameter asks for, with the user's modes in force

    def link_alone(self) -> None:
        with internals.without_torch_functions():
            if self.parameter.requires_grad:
                link([self.unsharded], [self.parameter])
            elif self.unsharded.requires_grad:
                self.unsharded.detach_()

    def linked_alias(self) -> Tensor:
        with internals.without_torch_functions():
            alias = self._last_alias = Tensor.detach(self.unsharded)
            if self.parameter.requires_grad:
                link([alias], [self.parameter])
        return alias

    def expose_on_host(self) -> None:
        if self.copy.device.type == "cpu":
            with internals.outside_user_modes():
                self.copy.expose()

    def get_data(self) -> Tensor:
        with internals.outside_user_modes():
            self.copy.expose(alias := internals.get_plain_data(self.unsharded))
        # With torch functions off, the caller is inside an operator, as a dispatch mode is.
        if self.copy.is_rounded and internals.are_subclass_functions_on():
            watched.watch_view(alias, self.copy)
        return alias

    def set_data(self, values: Tensor) -> None:
        shards = values if isinstance(values, Sharded) else copies.shards_of(values)
        if shards is not None:
            # bitsandbytes gives a weight its own values at each call.
            if (shards._store, shards._window) != (self.parameter._store, self.parameter._window):
                self.parameter.data = shards
            return
        with internals.outside_user_modes():
            self.copy.keep_writes()
            values = rounding.exact_values(values)
            plain = internals.get_plain_data(values)
            is_cast = plain.dtype is self.compute_dtype
            given = plain.to(self.store.dtype) if is_cast else plain
            is_offloaded = plain.device == self.copy.device != self.store.device
            give_values(self.parameter, given.to(self.store.device) if is_offloaded else given)
            store, window = self.parameter._store, self.parameter._window
            store.record("a write in forward", window, digest.of_values(plain))
            # Forward goes on with the given memory, which may differ by rank until it is restored.
            is_shared = store.is_resident and not is_offloaded
            self.follow(lambda _: store.resident if is_shared else _flat(plain, window))
            if not self.copy.is_rounded:
                self.copy.expose(values)


def _flat(values: Tensor, window: layout.Window) -> Tensor:
    if values.stride() != window.stride or values.is_conj() or values.is_neg():
        values = values.new_empty_strided(window.shape, window.stride).copy_(values)
    return values.as_strided((window.numel,), (1,))
