"""Averaging the gradients of a unit (one module's weights) together, while backward goes on.

See [Note: held gradients] in `autograd/gradients.py`, and [Note: the schedule] in `running_pass.py`
for transfers and passes.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from shardtensor import internals
from shardtensor.comm import callsite, joined
from shardtensor.comm.agreement import agree
from shardtensor.comm.channel import Channel
from shardtensor.comm.collectives import Plan
from shardtensor.tensor import transfer
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.gradients import allocate, layout_for
from shardtensor.tensor.storage import Storage
from shardtensor.training.autograd import gradients
from shardtensor.training.autograd.backward import Backward
from shardtensor.training.autograd.gradients import HeldGradient
from shardtensor.training.plan import UnitParameter, UnitPlan
from shardtensor.training.schedule.all_gather import PlannedUnit
from shardtensor.training.schedule.collective_order import Key
from shardtensor.training.schedule.running_pass import Pass

_accumulation = operator.attrgetter("accumulation")
_MOST_REDUCTIONS = 8


class Reduction(NamedTuple):
    """How the trained parameters of a unit are grouped into collectives."""

    parameters: list[UnitParameter]
    # The parameters whose gradients are summed in one call, with the plan of that collective.
    groups: list[tuple[list[UnitParameter], Plan]]
    # Replicas are never gathered, so the ranks compare them when they average instead.
    replicas: list[Storage]
    digest: int

    @staticmethod
    def of(plan: UnitPlan, dtype: torch.dtype | None) -> "Reduction":
        """For the parameters that require gradients now, unless `no_sync()` defers them."""
        with internals.without_torch_functions():
            chosen = tuple(map(internals.requires_grad, plan.sharded))
        if any(map(_accumulation, plan.leaves)):
            chosen = tuple(
                c and not f.is_deferred for c, f in zip(chosen, plan.leaves, strict=True)
            )
        if (found := plan.reductions.get(chosen)) is None:
            if len(plan.reductions) == _MOST_REDUCTIONS:
                plan.reductions.clear()
            parameters = [
                p for p, is_chosen in zip(plan.parameters, chosen, strict=True) if is_chosen
            ]
            found = plan.reductions[chosen] = _plan_reduction(plan, parameters, dtype)
        return found


class Reduce:
    """The `running_pass.Transfer` that averages a unit's held gradients.

    It may run more than once in its pass, and on ranks that have not used the unit. Each of its
    notes is two bit sets of parameters: those that got a gradient, and those that sent one.
    """

    is_gather = False
    # Whether it is in `Pass.waiting`.
    is_waiting = False
    _reduction = Reduction([], [], [], 0)
    _held = 0
    _has_started = False

    def __init__(self, unit: PlannedUnit, key: Key) -> None:
        self.key, self.position, self._unit = key, unit.position, unit
        self.action = f"average the gradients of {unit.name}"
        # By parameter number: the storages of `.grad`, and which were made only to send zeros.
        self._taking_part: dict[int, Storage] = {}
        self._lacked: set[int] = set()

    @staticmethod
    def none() -> "Reduce | None":
        return None

    def refresh(self) -> int | None:
        self._unit.plan()
        self._reduction = found = self._present()
        values = [store.digest.value for store in found.replicas]
        return hash((found.digest, *values)) if found.parameters else None

    def is_current(self) -> bool:
        return self._reduction is self._present()

    @property
    def may_get_more(self) -> bool:
        """Whether backward is still in the unit."""
        return self._unit.unsharded is not None

    def wait_in(self, during: Pass) -> Callable[[], "Reduce | None"]:
        """Join the pass's waiting reductions, at the first gradient. Returns a weak reference."""
        self.is_waiting, during.waiting[self] = True, None
        during.note(self.key, (0, 0))
        during.streams.note(self._unit.planned().layout.accelerator)
        afterwards = Backward.outermost().afterwards
        if not during.is_backward and during.settle_backward not in afterwards:
            afterwards.append(during.settle_backward)
        return weakref.ref(self)

    def hold(self, parameter: UnitParameter, gradient: Storage, is_new: bool) -> None:
        """Record a held gradient. It `is_new` unless it comes only from earlier backwards."""
        self._held |= is_new << parameter.number
        self._taking_part[parameter.number] = gradient

    def send(self, during: Pass) -> None:
        """Start averaging the held gradients, unless a read of `.grad` has averaged them all."""
        during.note(self.key, (self._held, 0))
        self._held, self.is_waiting = 0, False
        for store in self._taking_part.values():
            if getattr(store.pending_work, "whole", None) is not None:
                during.need(self.key)
                return

    def start(self, during: Pass) -> list[transfer.Averaging]:
        averagings, sent, offload = [], 0, self._unit.planned().offload
        join = None if self._has_started else joined.by_ranks.get(during.channel.ranks)
        self._has_started, home = True, during.streams.home if during.streams.others else None
        with internals.outside_user_modes():
            for parameters, plan in self._reduction.groups:
                stores, wholes = [], []
                for parameter in parameters:
                    store = _scratch(parameter) if during.has_failed else self._take_part(parameter)
                    if type(held := store.pending_work) is not HeldGradient:
                        held = gradients.hold(store, parameter.store)
                    sent |= (held.whole is not None) << parameter.number
                    stores.append(store)
                    wholes.append(held.take(store, plan.dtype, plan.device))
                if join is not None:
                    join.weigh_earlier([s.own_buffer for s in stores if s.own_buffer is not None])
                if home is not None:
                    for whole in wholes:
                        whole.record_stream(home)
                download = offload.download if offload else None
                averagings.append(
                    transfer.Averaging(plan, stores, wholes, "backward", self._purpose, download)
                )
        during.note(self.key, (0, sent))
        return averagings

    def budget_status(self) -> tuple[bool, bool]:
        return False, False

    def agree(self, channel: Channel) -> None:
        stores = [parameter.store for parameter in self._reduction.parameters]
        agree(channel, f"{self.action}, with", stores, written=self._reduction.replicas)

    def in_backward(self) -> Sequence[Key]:
        return ()

    def conclude(self, channel: Channel, notes: frozenset[tuple[int, int]]) -> Callable[[], None]:
        used = sent = 0
        for their_used, their_sent in notes:
            used, sent = used | their_used, sent | their_sent
        if (join := joined.by_ranks.get(channel.ranks)) is not None:
            sent = join.still_used(self._unit.key, sent)
        plan, hooked, site = self._unit.planned(), [], ("backward", callsite.user_position())
        with internals.outside_user_modes():
            if used:  # also on a rank that has had no gradient at all
                gradients.note_means(plan.leaves)
            for parameter, leaf in zip(plan.parameters, plan.leaves, strict=True):
                sharded, number = parameter.sharded, parameter.number
                if (store := self._taking_part.get(number)) is not None:
                    is_unsynced = leaf.accumulation is not None and leaf.accumulation.is_unsynced
                    store.pending_work = gradients.refuse_own if is_unsynced else None
                    if sent >> number & 1:
                        gradients.mark_reduced(store, channel.meetings, site)
                    elif number in self._lacked and _is_unwritten(sharded.grad, store):
                        sharded.grad = None
                if used >> number & 1 and internals.post_accumulate_hooks(sharded):
                    hooked.append(sharded)
        self._taking_part, self.is_waiting = {}, False
        return functools.partial(_run_hooks, hooked)

    def abandon(self) -> None:
        for store in self._taking_part.values():
            if store.pending_work is not None:  # otherwise it has been zeroed since
                store.pending_work = gradients.refuse_incomplete
        self._taking_part, self.is_waiting = {}, False

    def _present(self) -> Reduction:
        return Reduction.of(self._unit.planned(), self._unit.precision.reduce_dtype)

    def _purpose(self) -> str:
        return self.action

    def _take_part(self, parameter: UnitParameter) -> Storage:
        sharded, store = parameter.sharded, self._taking_part.get(parameter.number)
        if (gradient := internals.get_grad(sharded)) is None:
            self._lacked.add(parameter.number)
        elif (
            store
            and store.pending_work
            and isinstance(gradient, Sharded)
            and gradient._store is store
        ):
            return store
        if sharded._window != parameter.window or not gradients.can_accept(sharded):
            return _scratch(parameter)
        own = gradients.gradient_of(sharded)._store
        if own.pending_work is gradients.refuse_incomplete:
            return _scratch(parameter)
        self._taking_part[parameter.number] = own
        return own


def _plan_reduction(
    plan: UnitPlan, parameters: list[UnitParameter], wanted: torch.dtype | None
) -> Reduction:
    kinds: dict[tuple[int, torch.dtype, torch.dtype], list[UnitParameter]] = {}
    for parameter in parameters:
        own, bucket = parameter.store.dtype, plan.layout.bucket_of[parameter.store]
        dtype = (wanted or bucket.dtype) if own.is_floating_point else own
        kinds.setdefault((parameter.store.sharding.key, own, dtype), []).append(parameter)
    groups = []
    for (_, own, dtype), alike in kinds.items():
        cuts, first = [layout_for(p.window, p.store.cuts, own)[1] for p in alike], alike[0].store
        device = plan.layout.bucket_of[first].device
        groups.append((alike, Plan(first.sharding.row_channel(), cuts, dtype, device)))
    sizes = (
        (parameter.number, parameter.store.digest.twin, how.dtype.itemsize, *cuts[:4])
        for alike, how in groups
        for parameter, cuts in zip(alike, how.cuts, strict=True)
    )
    stores = (parameter.store for parameter in parameters)
    replicas = [store for store in stores if store.sharding.shards == 1 and store.whole is None]
    return Reduction(parameters, groups, replicas, hash(tuple(sizes)))


def _scratch(parameter: UnitParameter) -> Storage:
    """A throwaway gradient to send, since the other ranks expect one and `.grad` cannot serve."""
    return allocate(parameter.store, parameter.window, is_numbered=False)._store


def _is_unwritten(gradient: object, store: Storage) -> bool:
    return isinstance(gradient, Sharded) and gradient._store is store and not store.digest.version


def _run_hooks(parameters: list[Sharded]) -> None:
    for parameter in reversed(parameters):
        gradients.run_post_accumulate_hooks(parameter)
