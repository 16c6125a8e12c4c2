"""A unit: the parameters that are gathered together for one module's call, as in FSDP.

This file moves a unit between its states. The layout of its parameters is its *plan*: see
[Note: the plan] in `plan.py`. Its collectives run in a *pass*, one forward or backward of the whole
model: see [Note: the schedule] in `schedule/running_pass.py`.
"""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardtensor import internals
from shardtensor.comm import trace
from shardtensor.comm.channel import Channel, meetings_among
from shardtensor.comm.sharding import Sharding
from shardtensor.errors import ShardError, UnsupportedError
from shardtensor.tensor import remote, scope
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.quantised import Slot
from shardtensor.tensor.storage import Storage
from shardtensor.training.autograd.backward import Backward
from shardtensor.training.autograd.history import History, LinkedCall
from shardtensor.training.budget import Lease, SharedBudget, UnitMemory
from shardtensor.training.copies import User
from shardtensor.training.gather import gather_outside_pass, only_values
from shardtensor.training.kept_views import CallEnd, KeptViews
from shardtensor.training.offload import Offload
from shardtensor.training.plan import UnitPlan, warn_of_lost_savings
from shardtensor.training.pool import Pool
from shardtensor.training.precision import Precision
from shardtensor.training.schedule import passes, registry
from shardtensor.training.schedule.all_gather import FIRST_SINGLE, GATHER, REDUCE, AllGather
from shardtensor.training.schedule.collective_order import Key
from shardtensor.training.schedule.reduce import Reduce
from shardtensor.training.schedule.running_pass import Pass
from shardtensor.training.settings import Settings, as_builtin, from_builtins
from shardtensor.training.unsharded import UnshardedParameter
from shardtensor.training.unsharded_unit import UnshardedUnit, refuse_late_write

# The attribute that holds a wrapped module's unit.
UNIT = "_shardtensor_unit"


class State(enum.Enum):
    """Where a unit's values are."""

    SHARDED = "only in the shards"
    GATHERED = "also in memory that a call keeps for its backward, or the unit within a budget"
    UNSHARDED = "in that memory, which the modules' parameters show"


@dataclass(eq=False)
class Unit:
    """The fields are what `wrap()` decided. All other state follows from them and the modules."""

    name: str
    slots: list[Slot]
    precision: Precision
    # Whether the gathered memory stays from forward until backward.
    keeps_weights: bool
    # Identifies the unit, and is the same on all ranks. See `registry.add`.
    key: int = 0
    position: int = 0
    # The slots (places in a module that hold a parameter) that the precision policy does not cast.
    exact: frozenset[Slot] = frozenset()
    # The units inside this one's module, in the model's order.
    inner: Sequence["Unit"] = ()
    # Set only if `wrap()` was called on this unit's module itself.
    settings: Settings | None = None
    module: nn.Module | None = None
    # An entrance has no parameters. It only begins a pass when its module is called directly.
    is_entrance: bool = False
    pool: Pool | None = None
    budget: SharedBudget | None = None
    offload: Offload | None = None
    # The number of deep copies between the wrapped model and this unit's model.
    generation: int = 0
    handles: list[RemovableHandle] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.key = registry.add(self, self.key)
        self.memory, self.history = UnitMemory(self.pool, self.budget), History()
        if self.budget is not None:
            self.budget.units[self] = None
            self.budget.reconsider()
        is_exact = 0 < len(self.exact) == len(self.slots) and not self.inner
        is_cast = self.precision.cast_forward_inputs and not is_exact
        self.input_dtype = self.precision.param_dtype if is_cast else None
        # For `buffers.py`: whether the next forward broadcasts the module's buffers, from which
        # rank if not the first, and whether this rank has got them in a forward that it ran alone.
        self.syncs_buffers = bool(self.settings and self.settings.broadcast_buffers)
        self.buffer_source: int | None = None
        self.has_synced_alone = self.is_removed = False
        self.unsharded: UnshardedUnit | None = None
        self._plan: UnitPlan | None = None
        # The `UnshardedParameter`s by the `id` of the sharded ones. They outlast the plan.
        self._unsharded_parameters: dict[int, UnshardedParameter] = {}
        # Their version counters at the last reshard, to detect a later write through a view.
        self._write_counts: list[int] | None = None
        self._views, self._reduce = KeptViews(), Reduce.none
        # Set while the unit is unsharded: its memory, the pass, and the stream of the unshard.
        self._lease: Lease | None = None
        self._during: Pass | None = None
        self._stream: torch.Stream | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: as_builtin(getattr(self, name)) for name in self.__dataclass_fields__}
        # All ranks have the same count of meetings (exchanges of messages). With it in the key,
        # earlier copies that one rank made alone do not change the key of this copy.
        clock = meetings_among(sharding.ranks) if (sharding := self.sharding) else 0
        changes = {"key": hash((self.key, clock)), "generation": self.generation + 1}
        return new_unit, (), state | changes

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = {name: state[name] for name in self.__dataclass_fields__ if name in state}
        self.__init__(**from_builtins(stored))  # type: ignore[misc]

    @functools.cached_property
    def own_modules(self) -> frozenset[int]:
        """The `id`s of the submodules that have no unit of their own."""
        inside = () if self.module is None else internals.submodules(self.module)
        return frozenset(id(module) for module in inside if UNIT not in vars(module))

    @property
    def state(self) -> State:
        if self.unsharded is not None:
            return State.UNSHARDED
        return State.SHARDED if self.memory.gathered is None else State.GATHERED

    @property
    def sharding(self) -> Sharding | None:
        """The sharding of the unit's parameters or, if it has none, of the first inner unit's."""
        for unit in (self, *self.inner):
            if (sharding := unit.planned().sharding) is not None:
                return sharding
        return None

    @property
    def channel(self) -> Channel | None:
        sharding = (self._plan and self._plan.sharding) or self.sharding
        return sharding.channel(is_for_reading=not torch.is_grad_enabled()) if sharding else None

    def stop_broadcasting(self) -> None:
        """From now on, buffers are broadcast only when a caller sets `syncs_buffers`."""
        if self.settings is not None:
            self.settings = dataclasses.replace(self.settings, broadcast_buffers=False)
        self.syncs_buffers = False

    def remove(self) -> None:
        """Remove the unit's hooks and budget. A backward that is still to come goes on working."""
        self.is_removed = True
        if self.budget is not None:
            self.budget.units.pop(self, None)
            self.memory.reset()
        self.budget = self.memory.budget = None
        for handle in self.handles:
            handle.remove()

    # The plan

    def plan(self) -> UnitPlan:
        """The current plan, which is made anew if the modules' parameters have changed."""
        if self.unsharded is not None:
            return self.unsharded.plan
        if (plan := self._plan) is not None and plan.is_valid():
            return plan
        self.drop_plan()
        with internals.outside_user_modes():
            plan = UnitPlan(self, self.slots, self.exact, self.offload, self._unsharded_parameters)
            self.history.note_plan(plan)
        self._plan = plan
        self._unsharded_parameters = {id(p.sharded): p.unsharded for p in plan.parameters}
        warn_of_lost_savings(plan, self.name, self.slots, self.offload is not None)
        return plan

    def planned(self) -> UnitPlan:
        """Like `plan`, but without checking the modules' parameters again."""
        return self.unsharded.plan if self.unsharded is not None else self._plan or self.plan()

    def drop_plan(self) -> None:
        if self._plan is not None:
            self._plan = self._write_counts = None
            self.memory.reset()

    def worth_keeping(self) -> tuple[bool, int, int]:
        plan = self.plan()
        sizes = [(p.window.nbytes, p.sharded.requires_grad) for p in plan.parameters]
        frozen = sum(size for size, is_trained in sizes if not is_trained)
        return 2 * frozen > sum(size for size, _ in sizes), plan.layout.nbytes, self.position

    # Unsharding and resharding

    def acquire(self, user: User, during: Pass | None) -> UnshardedUnit:
        """Add a user, and unshard if it is the first."""
        if (unsharded := self.unsharded) is not None:
            unsharded.users.append(user)
            return unsharded
        plan, lease = self._gather(during)
        assert lease.gathered is not None
        is_training = getattr(self.module, "training", True)
        mode = internals.in_backward(), torch.is_grad_enabled(), is_training
        with internals.outside_user_modes():
            unsharded = UnshardedUnit(plan, lease.gathered, self._note_write)
            before, self._write_counts = self._write_counts, None
            if before is not None and before != unsharded.write_counts:
                refuse_late_write(plan, before, unsharded.write_counts)
            self.unsharded, self._lease, self._during = unsharded, lease, during
            unsharded.users.append(user)
            self._stream = lease.gathered.use_on_this_stream()
            if during is not None:
                during.units.add(self)
            self.memory.writes.begin(lease.gathered, mode)
            unsharded.unshard(self._views)
        return unsharded

    def release(self, user: User, end: CallEnd | None = None) -> None:
        """Remove a user, and reshard if it is the last. `end` is given when a forward ends."""
        if (unsharded := self.unsharded) is None or user not in unsharded.users:
            return  # `acquire` has raised
        try:
            if len(unsharded.users) == 1:
                with internals.outside_user_modes(), self._on_its_stream():
                    self._reshard(unsharded, end)
        finally:
            unsharded.users.remove(user)

    def link(self, call: LinkedCall, *, is_forward: bool) -> None:
        """Connect the unsharded parameters to autograd.

        See [Note: the link] in `autograd/link.py`.
        """
        assert self.unsharded is not None
        plan, is_first = self.unsharded.plan, len(self.unsharded.users) == 1
        with internals.without_torch_functions():
            if is_first and not is_forward:
                self.history.restore(plan, call)
            elif is_first and torch.is_grad_enabled():
                self.history.begin(plan, call, self._stream)
            self.history.follow_plan(plan)

    def show(self, is_shown: bool) -> None:
        if self.unsharded is not None:
            self.unsharded.show(is_shown)

    def check_resharded(self) -> None:
        """Raise if a pass ends with the unit unsharded. It would go on with outdated weights."""
        if self.unsharded is not None:
            raise ShardError(
                f"{self.name} still has its whole weights at the end of a pass. This is a bug in "
                "shardtensor: please report it. Until then, call shardtensor.unwrap() on the model."
            )

    def _gather(self, during: Pass | None) -> tuple[UnitPlan, Lease]:
        memory, plan, key = self.memory, self.planned(), (self.key, GATHER)
        if during is not None:
            during.streams.note(plan.layout.accelerator)
        lease = memory.lease()  # a strong reference, since the next lines may drop the last one
        for backward in Backward.running.copy().values():
            backward.recomputed = None
        if (found := memory.kept(plan.layout)) is not None:
            if during is not None and during.has_ahead(key):
                found = None  # another rank lacks the values, so this one must join the all-gather
        elif lease and lease.gathered and internals.in_backward():
            found = lease.gathered if lease.gathered.can_serve(plan.layout) else None
        if found is not None:
            found.advance()  # it may still be in flight, if another rank asked for it
            return plan, memory.hold(found)
        if during is None:
            memory.free()
            action = f"gather {self.name}"
            found = gather_outside_pass(plan.layout, "forward", action, is_read=remote.is_read())
        else:
            if lease is not None:
                memory.hold(None)  # free the old buffer before the new one is allocated
            found = during.need(key)
            found.refresh_residents()
        plan = self.planned()  # a queued operator may have run meanwhile, and changed the plan
        if found.layout is not plan.layout:
            return self._gather(during)
        return plan, memory.hold(found)

    def _reshard(self, unsharded: UnshardedUnit, end: CallEnd | None) -> None:
        plan, gathered, memory, during = (
            unsharded.plan,
            unsharded.gathered,
            self.memory,
            self._during,
        )
        try:
            lost = unsharded.write_back_changes()
            memory.writes.is_suspected |= bool(lost)
            is_kept = memory.kept(plan.layout) is gathered
            has_pass = bool(during and not during.is_over)
            memory.writes.end(gathered, unsharded.copy_of, has_pass=has_pass, is_kept=is_kept)
        except BaseException:
            memory.writes.forget()
            memory.free()  # the buffer holds a write that the shards lack
            raise
        finally:
            try:
                unsharded.reshard(self._views, end or CallEnd())
            finally:
                self.unsharded = self._lease = self._during = None
            if plan is self._plan:
                self._write_counts = list(map(internals.plain_write_count, plan.unsharded))
        for store in lost if end is not None else ():
            if not store.is_resident or self.precision.param_dtype:
                raise UnsupportedError(
                    f"{store.name} was replaced during a wrapped forward, which went on with the "
                    "values from before. Do that outside forward."
                )

    def _on_its_stream(self) -> contextlib.AbstractContextManager[Any]:
        """The stream of the unshard. Backward reshards from the next unit, maybe on another."""
        stream, self._stream = self._stream, None
        if stream is None or stream == torch.accelerator.current_stream(stream.device):
            return _NO_CONTEXT
        return stream

    def _note_write(self, store: Storage, is_counted: bool) -> None:
        """Have the ranks compare their writes when the pass ends."""
        self.memory.writes.is_suspected = True
        if (during := self._during) is not None and not during.is_over:
            position = 0 if is_counted else self.plan().layout.position_of[store]
            during.note((self.key, GATHER), (position, is_counted))

    # What a pass asks of the unit

    def transfer(self, number: int) -> AllGather | Reduce:
        return Reduce(self, (self.key, number)) if number == REDUCE else AllGather(self, number)

    def forward_guess(self) -> list[Key]:
        """The collectives to try in a first forward: an all-gather per unit on the same ranks."""
        units = (unit for unit in (self, *self.inner) if not unit.is_entrance)
        channel = self.channel
        return [(unit.key, GATHER) for unit in units if unit.channel in (None, channel)]

    # What the unit's storages ask of it. See `membership.UnitOfStorage`.

    def gather_one(self, store: Storage, op: object) -> Tensor | None:
        """Gather one storage for a use outside its module. None if a plain read will do."""
        channel = store.sharding.channel(is_for_reading=True)
        if channel.is_handler_or_other_thread() and not torch.is_grad_enabled():
            return None
        during, plan = passes.running(channel, may_begin=True), self.plan()
        store.settle()
        if store not in plan.on_store or (store.private is not None and during is None):
            return None
        store.run_pending_work()
        held = self.memory.gathered if self.unsharded is None else None
        if held and held.can_serve(plan.layout) and held.whole_of(store).dtype is store.dtype:
            held.advance()
            held.use_on_this_stream()
            with internals.outside_user_modes():
                return held.whole_of(store).clone()
        if during is None and remote.is_read():
            return None
        parameter = plan.parameters[plan.on_store[store][0]]
        nbytes, shape = store.numel * store.dtype.itemsize, parameter.window.shape
        trace.permit_gather(op, store.name, shape, nbytes, True, scope.is_computing())
        if during is None:
            return passes.gather_in_turn(store, op)
        during.streams.note(plan.layout.accelerator)
        return only_values(during.need((self.key, FIRST_SINGLE + parameter.number)))

    def follow(self, store: Storage, values_of: Callable[[Storage], Tensor]) -> None:
        if self.unsharded is not None:
            with internals.outside_user_modes():
                self.unsharded.follow(store, values_of)

    def follow_requires_grad(self, parameter: Sharded) -> None:
        if self.unsharded and (found := self.unsharded.plan.by_id.get(id(parameter))):
            with internals.without_torch_functions():
                self.history.follow_requires_grad([found])

    def average_later(self, parameter: Sharded, gradient: Storage, is_new: bool) -> bool:
        """Have a parameter's gradient averaged with the unit's. False if it is not in the plan."""
        if (found := self.planned().by_id.get(id(parameter))) is None:
            return False
        if (reduce := self._reduce()) is None or not reduce.is_waiting:
            during = passes.running(found.store.sharding.channel(), may_begin=True)
            assert during is not None
            reduce = during.transfer((self.key, REDUCE))
            self._reduce = reduce.wait_in(during)
        reduce.hold(found, gradient, is_new)
        return True


_NO_CONTEXT = contextlib.nullcontext()


def new_unit() -> Unit:
    """Stored pickles name this function, so it must stay in this module."""
    return Unit.__new__(Unit)
