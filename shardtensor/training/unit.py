"""A unit: the parameters that one module's call gathers together."""

import collections
import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardtensor import internals
from shardtensor.comm import trace
from shardtensor.comm.channel import Channel
from shardtensor.comm.sharding import Sharding
from shardtensor.tensor.sharded_tensor import ShardedTensor, behind
from shardtensor.tensor.storage import Storage
from shardtensor.training import passes, schedule
from shardtensor.training.gather import Gather, Layout, Pool
from shardtensor.training.itinerary import Key
from shardtensor.training.no_sync import keep_for_later
from shardtensor.training.precision import Precision
from shardtensor.training.reduce import Reduce
from shardtensor.training.unsharded import Member, Slot

# The attribute that holds a wrapped module's unit.
UNIT = "_shardtensor_unit"

# The numbers of a unit's transfers. From `_FIRST_ALONE` on, each gathers one member.
_GATHER, _REDUCE, _FIRST_ALONE = range(3)

_keys_given: collections.Counter[int] = collections.Counter()


@dataclass(frozen=True)
class Settings:
    """The arguments of one call of `wrap()`."""

    chosen: Sequence[nn.Module] = ()
    is_default_choice: bool = True
    precision: Precision | None = None
    reshard_after_forward: bool = True
    broadcast_buffers: bool = True
    ignored: Sequence[Tensor] = ()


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
    handles: list[RemovableHandle] = field(default_factory=list)

    def __post_init__(self) -> None:
        _keys_given[self.key] += 1
        self.key = hash((self.key, _keys_given[self.key]))
        schedule.sources[self.key] = self
        self.members: list[Member] = []
        self.members_on: dict[Storage, list[Member]] = {}
        self.layout = Layout(())
        self.recurrent: set[nn.RNNBase] = set()
        self.input_dtype: torch.dtype | None = None
        # How many calls have the unsharded parameters in place, and the `InPlace` that they share.
        self.depth = 0
        self.in_place: Any = None
        # Whether the next forward broadcasts buffers, as DDP decides that.
        self.syncs_buffers = True
        # The modes, of autograd and of the module, in which the unit has been in place.
        self.modes_seen: set[tuple[bool, ...]] = set()
        self._snapshot: list[Any] | None = None
        self._trainers: list[_Trainer] = []
        self._is_released = False
        self._transfers: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def gather(self) -> Gather:
        return self.transfer(_GATHER)

    @property
    def sharding(self) -> Sharding | None:
        """That of its parameters or, if it has none, of the first ones inside it."""
        units = (self, *self.inner)
        return next((u.members[0].sharding for u in units if u.refresh()), None)

    @property
    def channel(self) -> Channel | None:
        sharding = self.members[0].sharding if self.members else self.sharding
        return sharding.channel() if sharding else None

    def forward_guess(self) -> list[Key]:
        """The list for a first pass: this unit and those inside it, on the same ranks."""
        units = (unit for unit in (self, *self.inner) if not unit.is_entrance)
        return [(unit.key, _GATHER) for unit in units if unit.channel in (None, self.channel)]

    def transfer(self, number: int) -> Any:
        if number not in self._transfers:
            self._transfers[number] = self._make_transfer(number)
        return self._transfers[number]

    def refresh(self) -> list[Member]:
        """The parameters on the first one's ranks and device. Any others gather when used."""
        if not self.depth and self._snapshot != self._take_snapshot():
            with internals.outside_user_modes():
                self._describe()
        return self.members

    def release(self) -> None:
        """Leave the parameters to others. A backward that is still to come goes on working."""
        self._is_released, self._trainers = True, []

    def _take_snapshot(self) -> list[Any]:
        """Enough to notice that a parameter has been replaced, moved, cast or gathered."""
        return [
            (id(p), store := p._store, p._window, store.form, store.whole is None)
            if isinstance(p := owner._parameters.get(name), ShardedTensor)
            else None
            for owner, name in self.slots
        ]

    def _describe(self) -> None:
        known = {id(member.parameter): member for member in self.members}
        found: dict[int, tuple[Member, list[Slot]]] = {}
        first = None
        for number, slot in enumerate(self.slots):
            parameter = behind(slot.owner._parameters.get(slot.name))
            if isinstance(parameter, ShardedTensor) and parameter._store.sharding.index is not None:
                store = parameter._store
                first = first or store
                is_alike = (
                    store.sharding.ranks == first.sharding.ranks and store.device == first.device
                )
                if is_alike and parameter._window.dtype == store.dtype:
                    if id(parameter) not in found:
                        found[id(parameter)] = known.get(id(parameter)) or Member(parameter, 0), []
                        found[id(parameter)][0].number = number
                    found[id(parameter)][1].append(slot)
                    slot.owner._parameters[slot.name] = parameter  # type: ignore[assignment]
        self._snapshot = self._take_snapshot()

        dtypes: dict[Storage, torch.dtype | None] = {}
        for member, slots in found.values():
            store = member.parameter._store
            is_exact = not self.exact.isdisjoint(slots)
            dtype = None if is_exact else self.precision.compute_dtype(slots[0].owner, store.dtype)
            member.describe(slots, dtypes.setdefault(store, dtype))
        self.members = [member for member, _ in found.values()]
        self.layout = Layout((store, dtype or store.dtype) for store, dtype in dtypes.items())
        self.members_on = {store: [] for store in dtypes}
        for member in self.members:
            section = self.layout.section_of[member.store]
            member.place = section, section.offsets[member.store] + member.window.offset
            self.members_on[member.store].append(member)
        self.recurrent = {s.owner for s in self.slots if isinstance(s.owner, nn.RNNBase)}
        is_exact = 0 < len(self.exact) == len(self.slots) and not self.inner
        is_cast = self.precision.cast_forward_inputs and not is_exact
        self.input_dtype = self.precision.param_dtype if is_cast else None
        self._trainers = [_Trainer(self, m) for m in self.members if not self._is_released]

    def _make_transfer(self, number: int) -> Any:
        key = self.key, number
        if number == _REDUCE:
            return Reduce(key, self.name, self.position, self, self.precision.reduce_dtype)
        if number == _GATHER:
            backward = [key] * (not self.keeps_weights) + [(self.key, _REDUCE)] * bool(self.slots)
            return Gather(key, self.name, self.position, self._whole_layout, backward, self.pool)
        name = self.slots[number - _FIRST_ALONE].name
        alone = functools.partial(self._layout_of, number - _FIRST_ALONE)
        return Gather(key, f"a {name} of {self.name}", self.position, alone, [key], None)

    def _whole_layout(self, may_have_changed: bool) -> Layout:
        if may_have_changed:
            self.refresh()
        return self.layout

    def _layout_of(self, number: int, _: bool) -> Layout:
        self.refresh()
        return next((t.layout for t in self._trainers if t.member.number == number), _EMPTY)


_EMPTY = Layout(())


class _Trainer:
    """See `storage.Trainer`."""

    def __init__(self, unit: Unit, member: Member) -> None:
        self.unit, self.member = unit, member
        self.compute_dtype = member.compute_dtype
        self.casts_inputs = unit.precision.cast_forward_inputs
        member.store.trainer_ref = weakref.ref(self)

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout([(self.member.store, self.member.store.dtype)])

    def gather(self, store: Storage, op: object) -> Tensor | None:
        during = passes.running(store.sharding.channel(), may_begin=True)
        if during is None or store is not self.member.store:
            return None
        nbytes = store.numel * store.dtype.itemsize
        trace.permit_gather(op, store.name, self.member.window.shape, nbytes, whole=True)
        store.catch_up()
        gathered = self.unit.transfer(_FIRST_ALONE + self.member.number).fetch(during)
        ((section, buffer),) = gathered.buffers.items()
        return buffer if len(buffer) == store.numel else section.whole_of(store, buffer).clone()

    def on_gradient_held(self, parameter: Tensor, gradient: Storage) -> bool:
        unit = self.unit
        for member in unit.members_on.get(self.member.store, ()):
            if member.parameter is parameter:
                break
        else:
            return False
        keep_for_later(parameter, gradient)
        reduce = unit.transfer(_REDUCE)
        if not reduce.is_waiting:
            during = passes.running(unit.channel, may_begin=True)
            assert during is not None
            passes.await_reduction(reduce, during, lambda: bool(unit.depth))
        reduce.hold(member, gradient)
        return True
