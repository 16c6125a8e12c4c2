"""A unit: the parameters that one module's call gathers together."""

import dataclasses
import enum
import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardtensor import internals
from shardtensor.comm import world
from shardtensor.comm.channel import Channel, meetings_among
from shardtensor.comm.sharding import Sharding
from shardtensor.errors import ShardError, UnsupportedError
from shardtensor.tensor import quantised, scope
from shardtensor.tensor.base import Sharded, behind
from shardtensor.tensor.quantised import Slot
from shardtensor.tensor.storage import Storage
from shardtensor.training import copies
from shardtensor.training.autograd.backward import Backward
from shardtensor.training.autograd.history import History
from shardtensor.training.autograd.link import Intake
from shardtensor.training.budget import Budget
from shardtensor.training.copies import WholeCopy
from shardtensor.training.gather import Layout, Pool, Section
from shardtensor.training.holding import Holding, Memory
from shardtensor.training.member import Member
from shardtensor.training.offload import Offload
from shardtensor.training.precision import Precision
from shardtensor.training.schedule.order import Pass, Schedule
from shardtensor.training.schedule.transfers import Transfers
from shardtensor.training.uncounted import UncountedWrites

# The attribute that holds a wrapped module's unit.
UNIT = "_shardtensor_unit"


class State(enum.Enum):
    """Where a unit's values are."""

    SHARDED = "only in the shards"
    GATHERED = "also in memory that a call keeps for its backward, or the unit within a budget"
    UNSHARDED = "in that memory, which the modules' parameters show"


@dataclass(frozen=True)
class Settings:
    """The arguments of one call of `wrap()`."""

    chosen: Sequence[nn.Module] = ()
    is_default_choice: bool = True
    precision: Precision | None = None
    reshard_after_forward: bool = True
    broadcast_buffers: bool = True
    ignored: Sequence[Tensor] = ()
    keep_gathered: int = 0
    offload: Offload | None = None


@dataclass(eq=False)
class Unit:
    name: str
    slots: list[Slot]
    precision: Precision
    keeps_weights: bool
    # The same on all ranks.
    key: int = 0
    position: int = 0
    # The slots that keep their dtype under the policy.
    exact: frozenset[Slot] = frozenset()
    # The units inside this one's module, in the model's order.
    inner: Sequence["Unit"] = ()
    # Those of a module that `wrap()` was called on.
    settings: Settings | None = None
    module: nn.Module | None = None
    # Whether it is only there to begin a pass, for when its module is called on its own.
    is_entrance: bool = False
    pool: Pool | None = None
    budget: Budget | None = None
    offload: Offload | None = None
    handles: list[RemovableHandle] = field(default_factory=list)

    def __post_init__(self) -> None:
        Schedule.origins[self.key] += 1
        self.key = hash((self.key, Schedule.origins[self.key]))
        Schedule.units[self.key] = self
        self.members: list[Member] = []
        self.layout = Layout(())
        self.copies: dict[Storage, WholeCopy] = {}
        self.input_dtype: torch.dtype | None = None
        # Whether the next forward broadcasts buffers, as DDP decides that.
        self.syncs_buffers = bool(self.settings and self.settings.broadcast_buffers)
        # The rank that they come from, if not the first.
        self.buffer_source: int | None = None
        # Whether this rank has since run a forward alone. See [Note: acting alone].
        self.has_synced_alone = False
        # The `Visit`s that are using the unit, and the pass that the first has come in.
        self.users: list[Any] = []
        self._during: Pass | None = None
        self.is_shown = True
        self._in_use: Memory | None = None
        self._history = History()
        self.members_on: dict[Storage, list[Member]] = {}
        self._recurrent: set[nn.RNNBase] = set()
        self._uncounted = UncountedWrites()
        self._snapshot: list[Any] | None = None
        self.holding = Holding(self, self._uncounted.settle)
        self.transfers = Transfers(self, self._uncounted.compare)
        self._is_removed = False

    def __getstate__(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self.__dataclass_fields__}
        # So that the copies that one rank has made alone do not count towards a later one's key.
        clock = meetings_among(sharding.ranks) if (sharding := self.sharding) else 0
        return {**state, "key": hash((self.key, clock))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def state(self) -> State:
        if self.users:
            return State.UNSHARDED
        return State.SHARDED if self.holding.memory() is None else State.GATHERED

    @property
    def sharding(self) -> Sharding | None:
        """That of its parameters or, if it has none, of the first ones inside it."""
        units = (self, *self.inner)
        return next((u.members[0].sharding for u in units if u.refresh()), None)

    @property
    def channel(self) -> Channel | None:
        sharding = self.members[0].sharding if self.members else self.sharding
        return sharding.channel(is_for_reading=not torch.is_grad_enabled()) if sharding else None

    # Its parameters

    def refresh(self) -> list[Member]:
        """The leaves on the first one's ranks and device. Any others gather when used."""
        if not self.users and self._snapshot != self._take_snapshot():
            with internals.outside_user_modes():
                self._describe()
        return self.members

    def stop_broadcasting(self) -> None:
        """From now on, buffers are broadcast only when someone sets `syncs_buffers`."""
        if self.settings is not None:
            self.settings = dataclasses.replace(self.settings, broadcast_buffers=False)
        self.syncs_buffers = False

    def remove(self) -> None:
        """Leave the parameters to others. A backward that is still to come goes on working."""
        self._is_removed, self.budget = True, None
        self.holding.let_go()
        for handle in self.handles:
            handle.remove()
        for member in self.members:
            for store in (member.store, member.parameter._store):
                if getattr(store.in_unit(), "unit", None) is self:
                    store.in_unit = lambda: None

    def _take_snapshot(self) -> list[Any]:
        """Enough to notice that a parameter has been replaced, moved, cast or gathered."""
        return [
            (id(p), store := p._store, p._window, store.form, store.digest, store.whole is None)
            if isinstance(
                p := slot.tensor if slot[2] else slot[0]._parameters.get(slot[1]), Sharded
            )
            else id(p)
            for slot in self.slots
        ]

    def _describe(self) -> None:
        known = {id(member.parameter): member for member in self.members}
        found: dict[int, tuple[Member, list[Slot]]] = {}
        first = None
        for number, slot in enumerate(self.slots):
            parameter = behind(slot.tensor)
            if isinstance(parameter, Sharded) and parameter._store.sharding.index is not None:
                store = parameter._store
                first = first or store
                is_alike = (
                    store.sharding.ranks == first.sharding.ranks and store.device == first.device
                )
                if is_alike and parameter._window.dtype == store.dtype and parameter.is_leaf:
                    if id(parameter) not in found:
                        found[id(parameter)] = known.get(id(parameter)) or Member(parameter), []
                        found[id(parameter)][0].number = number
                    found[id(parameter)][1].append(slot)
                    slot.table[slot.name] = parameter
        self._snapshot = self._take_snapshot()

        self.copies, self.members_on, self.transfers.layouts_of_one = {}, {}, {}
        offload = self.offload if first is not None and first.device.type == "cpu" else None
        device = offload.device if offload else None
        for member, slots in found.values():
            if (store := member.parameter._store) not in self.copies:
                is_part = slots[0].path or quantised.is_quantised(member.parameter)
                is_exact = is_part or not self.exact.isdisjoint(slots)
                dtype = self.precision.compute_dtype(slots[0].owner, store.dtype)
                dtype = store.dtype if is_exact or dtype is None else dtype
                self.copies[store] = WholeCopy(store, dtype, self, device)
                if offload is not None:
                    offload.adopt(store)
                if not self._is_removed:
                    store.in_unit = weakref.ref(self.copies[store])
            member.describe(slots, self.copies[store])
            self.members_on.setdefault(store, []).append(member)
        self.members = [member for member, _ in found.values()]
        self.layout = Layout(((store, copy.dtype) for store, copy in self.copies.items()), offload)
        if self.budget is not None:
            self.holding.let_go()
            self.budget.reconsider()
        self._warn_of_lost_savings(is_moved=bool(self.offload and found and not offload))
        self._recurrent = {s.owner for s in self.slots if isinstance(s.owner, nn.RNNBase)}
        is_exact = 0 < len(self.exact) == len(self.slots) and not self.inner
        is_cast = self.precision.cast_forward_inputs and not is_exact
        self.input_dtype = self.precision.param_dtype if is_cast else None

    def _warn_of_lost_savings(self, *, is_moved: bool) -> None:
        """What the user has done since `wrap()` gives the right values, but takes the memory."""
        if is_moved:
            warnings.warn(
                f"{self.name} has been moved to the device since wrap(offload=...), and is no "
                "longer offloaded. Leave that move out, or wrap the model after it.",
                stacklevel=2,
            )
        for owner, name in dict.fromkeys((s.owner, (*s.path, s.name)[0]) for s in self.slots):
            if world.size() > 1 and quantised.has_whole_parts(owner, name):
                warnings.warn(
                    f"A quantised {name} in {self.name} has been made since wrap(), and is whole "
                    "on every rank. Call shardtensor.wrap() on the model again.",
                    stacklevel=2,
                )
                return

    # Its states

    def acquire(self, user: Any, during: Pass | None) -> None:
        """Unshard for the first user. It calls `release` even if this raises."""
        try:
            if not self.users:
                self._gather(during)
        finally:
            self.users.append(user)
        if len(self.users) == 1:
            self._unshard(during)

    def release(self, user: Any) -> None:
        try:
            if self.users == [user] and self._in_use is not None:
                with internals.outside_user_modes():
                    self._reshard(self._in_use, is_forward=user is user.call.forward)
        finally:
            self.users.remove(user)

    def show(self, is_shown: bool) -> None:
        """While it is unsharded, give the modules the unsharded parameters or the sharded ones."""
        self.is_shown = is_shown or not self.users
        for member in self.members if self.users else ():
            pair = member.parameter, member.unsharded
            for table, name in member.entries:
                if table.get(name) is pair[not is_shown]:
                    table[name] = pair[is_shown]

    def check_at_rest(self) -> None:
        """At the end of a pass. Going on would silently compute with old values."""
        left = [
            m for m in self.members for table, key in m.entries if table.get(key) is m.unsharded
        ]
        if left or self.state is State.UNSHARDED:
            raise ShardError(
                f"{self.name} still has its whole weights at the end of a pass. This is a bug in "
                "shardtensor: please report it. Until then, call shardtensor.unwrap() on the model."
            )

    def _gather(self, during: Pass | None) -> None:
        _held = self.holding.memory()  # so that it stays, if it is what was recomputed
        for backward in list(Backward.running.values()):
            backward.recomputed = None
        self._in_use = self.holding.fill(self.transfers.gather, during)

    def _unshard(self, during: Pass | None) -> None:
        assert self._in_use is not None and self._in_use.gathered is not None
        gathered, self._during = self._in_use.gathered, during
        if during is not None:
            during.units.add(self)
        is_training = getattr(self.module, "training", True)
        mode = internals.in_backward(), torch.is_grad_enabled(), is_training
        with internals.outside_user_modes():
            for section, buffer in gathered.buffers.items():
                gathered.buffers[section] = section.into_viewed(buffer)
            self._uncounted.begin(gathered, mode)
            before_read = self._before_read
            for section, buffer in gathered.buffers.items():
                if section.is_copy or buffer.untyped_storage().nbytes() == buffer.nbytes:
                    copies.mark(buffer, functools.partial(self._copy_at, section))
                for store, offset in section.offsets.items():
                    self.copies[store].attach(buffer, offset)
                    store.set_pending_work(before_read)
            for member in self.members:
                member.unshard()

    def _reshard(self, memory: Memory, *, is_forward: bool) -> None:
        gathered, memory.gathered = memory.gathered, None  # not kept if a write to it is refused
        assert gathered is not None
        during, attached = self._during, [c for c in self.copies.values() if c.buffer is not None]
        # Those with a write that has not gone through the dispatcher, such as a checkpoint's.
        lost = [m.copy.store for m in self.members if m.copy.store is not m.parameter._store]
        try:
            for copy in attached:
                if copy.version == copy.store.digest.version:
                    copy.keep_writes(is_last=True)
                else:
                    lost.append(copy.store)
            self._uncounted.is_suspected |= bool(lost)
            is_kept = memory is self.holding.kept and gathered.can_serve(self.layout)
            has_pass = bool(during and not during.is_over)
            self._uncounted.end(gathered, self.copies, has_pass=has_pass, is_kept=is_kept)
            memory.gathered = gathered
        finally:
            self._in_use = self._during = None
            self.is_shown = True
            for member in self.members:
                member.reshard()
            for copy in attached:
                copy.store.set_pending_work(None)
                if copy.is_assigned:
                    copies.unmark(self.copies.pop(copy.store).whole)
                copy.detach()
            for section, buffer in gathered.buffers.items():
                copies.unmark(buffer)
                if section.is_copy and self.holding.pool.give_up(buffer):
                    section.viewed = weakref.ref(buffer.untyped_storage())
            for owner in self._recurrent:
                internals.refresh_weight_list(owner)
        for store in lost if is_forward else ():
            if not store.is_resident or self.precision.param_dtype:
                raise UnsupportedError(
                    f"{store.name} was replaced during a wrapped forward, which went on with the "
                    "values from before. Do that outside forward."
                )

    def has_viewed_memory(self) -> bool:
        """While it is unsharded: whether more than its parameters and its own records use that."""
        gathered = self._in_use.gathered if self._in_use and len(self.users) == 1 else None
        if gathered is None or self.holding.kept is not None:
            return False
        copied = (buffer for section, buffer in gathered.buffers.items() if section.is_copy)
        others = sum(map(self.holding.pool.other_users, copied))
        return others > sum(self.layout.section_of[m.store].is_copy for m in self.members)

    def _copy_at(self, section: Section, byte: int) -> WholeCopy:
        return self.copies[section.store_at(byte // section.dtype.itemsize)]

    # Autograd. See [Note: the link].

    def link(self, call: Any, intake: Intake | None) -> None:
        """Ready the unsharded parameters for a forward, or with no `intake` for a backward."""
        is_first, is_recorded = len(self.users) == 1, torch.is_grad_enabled() or intake is None
        with internals.without_torch_functions():
            if is_first and intake is None:
                self._history.restore(self.members, call)
            elif is_first and intake and is_recorded:
                self._history.begin(self.members, call, intake)
            autocasts = internals.is_any_autocast_on()
            for member in self.members:
                is_trained = member.parameter.requires_grad
                if member.unsharded.requires_grad != is_trained:
                    member.link_alone()
                if is_recorded and (is_trained or autocasts):
                    member.watch()

    def follow_requires_grad(self, parameter: Sharded) -> None:
        with internals.without_torch_functions():
            for member in self.members:
                is_shown = member.parameter is parameter and member.unsharded.member is not None
                if is_shown and member.unsharded.requires_grad != parameter.requires_grad:
                    member.link_alone()
                    member.watch()

    def average_later(
        self, parameter: Sharded, on: Storage, gradient: Storage, is_new: bool
    ) -> bool:
        """Have a member's gradient averaged with the unit's. False if it is no member."""
        for member in self.members_on.get(on, ()):
            if member.parameter is parameter:
                self.transfers.reduce.hold(member, gradient, is_new=is_new)
                return True
        return False

    # Writes while it is unsharded

    def note_write(self, store: Storage, *, is_counted: bool) -> None:
        """Have the ranks compare their writes when the pass ends."""
        self._uncounted.is_suspected = True
        if self._in_use is not None and self.copies[store].buffer is not None:
            store.set_pending_work(self._before_read)
        if self._during is not None and not self._during.is_over:
            position = 0 if is_counted else self.layout.stores.index(store)
            self._during.note(self.transfers.gather, (position, is_counted))

    def follow(self, store: Storage, values_of: Callable[[Storage], Tensor]) -> None:
        """A storage has been written to, or the parameters on it have been given another."""
        with internals.outside_user_modes():
            for member in self.members if self._in_use is not None else ():
                if member.copy.store is store and member.unsharded.member is not None:
                    member.follow(values_of)

    def add_copy(self, store: Storage, whole: Tensor) -> WholeCopy:
        """For a storage that a parameter has been given in forward."""
        copy = self.copies[store] = WholeCopy(store, whole.dtype, self, whole.device)
        copy.attach(whole)
        copy.is_assigned = True
        if copy.is_rounded:
            copies.mark(whole, lambda _: copy)
        return copy

    def _before_read(self, store: Storage) -> None:
        """Someone uses the sharded tensor while its copy may be ahead of it."""
        Backward.settle()
        scope.recover()
        if (copy := self.copies.get(store)) is not None and copy.buffer is not None:
            with internals.outside_user_modes():
                copy.keep_writes()
