"""Averaging a unit's gradients together, while backward goes on. See [Note: held gradients]."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from shardtensor import internals
from shardtensor.comm import callsite
from shardtensor.comm.agreement import agree
from shardtensor.comm.channel import Channel
from shardtensor.comm.collectives import Plan
from shardtensor.tensor import transfer
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.gradients import allocate, layout_for
from shardtensor.tensor.storage import Storage
from shardtensor.training.autograd import gradients
from shardtensor.training.autograd.backward import Backward
from shardtensor.training.gather import Layout
from shardtensor.training.member import Member
from shardtensor.training.offload import Offload
from shardtensor.training.schedule import passes
from shardtensor.training.schedule.itinerary import Key
from shardtensor.training.schedule.order import Pass


class HasMembers(Protocol):
    members: list[Member]
    users: list[Any]
    layout: Layout

    def refresh(self) -> list[Member]: ...


class _Group(NamedTuple):
    """Members whose gradients are summed in one call."""

    members: list[Member]
    plan: Plan
    offload: Offload | None


class Reduce:
    """The transfer that averages what a unit's gradients hold. See `schedule.Transfer`.

    It may run more than once in a pass, and on ranks that have not used the unit. Its notes are
    two sets of members, as bits: those that got a gradient, and those that sent one.
    """

    is_gather = False

    def __init__(
        self,
        key: Key,
        name: str,
        position: int,
        unit: HasMembers,
        dtype: torch.dtype | None,
    ) -> None:
        self.key, self.action, self.position = key, f"average the gradients of {name}", position
        self._unit, self._dtype = unit, dtype
        self._members: list[Member] = []
        self._chosen: list[Member] = []
        self._groups: list[_Group] = []
        self._digest = 0
        # In this pass: who has been given a `.grad` to take part, and who waits to be averaged.
        self._lacked: set[Member] = set()
        self._taking_part: dict[Member, Storage] = {}
        self._held = 0
        # For `Join`: whether it has started in this pass, and who has had a gradient lately.
        self._has_started, self._used_lately = False, 0

    def refresh(self) -> int:
        members = self._unit.refresh()
        chosen = self._choose(members)
        if members is not self._members or chosen != self._chosen:
            self._members, self._chosen, self._groups = members, chosen, self._group(chosen)
            sizes = (
                (m.number, m.store.digest.twin, group.plan.dtype.itemsize, *cuts[:4])
                for group in self._groups
                for m, cuts in zip(group.members, group.plan.cuts, strict=True)
            )
            self._digest = hash(tuple(sizes))
        return hash((self._digest, *[store.digest.value for store in self._replicas()]))

    def is_current(self) -> bool:
        members = self._unit.members
        return members is self._members and self._choose(members) == self._chosen

    @property
    def may_get_more(self) -> bool:
        """Whether backward is still in the unit."""
        return bool(self._unit.users)

    def hold(self, member: Member, gradient: Storage, *, is_new: bool) -> None:
        """Note that a member's `.grad` holds a gradient: of this backward, or only of earlier."""
        if not self._held:
            during = passes.running(member.sharding.channel(), may_begin=True)
            assert during is not None
            during.waiting[self] = None
            during.note(self, (0, 0))
            afterwards = Backward.outermost().afterwards
            if not during.is_backward and during.settle_backward not in afterwards:
                afterwards.append(during.settle_backward)
        self._held |= is_new << member.number
        self._taking_part[member] = gradient

    def send(self, during: Pass) -> None:
        """Have what is held averaged, unless that has been done."""
        during.note(self, (self._held, 0))
        self._held = 0
        works = (store.pending_work for store in self._taking_part.values())
        if any(getattr(work, "whole", None) is not None for work in works):
            during.need(self)

    def start(self, during: Pass) -> list[transfer.Averaging]:
        averagings, sent, channel = [], 0, during.channel
        # DDP averages all that has built up in `.grad`, with zeros for the ranks that have joined.
        share = channel.active_share if channel.divides_by_all and not self._has_started else 1
        self._has_started = True
        with internals.outside_user_modes():
            for members, plan, offload in self._groups:
                stores, wholes = [], []
                for member in members:
                    store = _scratch(member) if during.has_failed else self._take_part(member)
                    if share < 1 and store.own_buffer is not None:
                        store.own_buffer.mul_(share)
                    held = gradients.hold(store, member.store)
                    sent |= (held.whole is not None) << member.number
                    stores.append(store)
                    wholes.append(held.take(store, plan.dtype, plan.device))
                download = offload.download if offload else None
                averagings.append(
                    transfer.Averaging(
                        plan, stores, wholes, "backward", lambda: self.action, download
                    )
                )
        during.note(self, (0, sent))
        return averagings

    def keeping(self) -> tuple[bool, bool]:
        return False, False

    def agree(self, channel: Channel) -> None:
        stores = [member.store for member in self._chosen]
        agree(channel, f"{self.action}, with", stores, written=self._replicas())

    def in_backward(self) -> Sequence[Key]:
        return ()

    def conclude(self, channel: Channel, notes: frozenset[tuple[int, int]]) -> Callable[[], None]:
        used = sent = 0
        for their_used, their_sent in notes:
            used, sent = used | their_used, sent | their_sent
        if channel.active_share < 1:  # under DDP, a joined rank goes on claiming those as used
            sent |= self._used_lately
        self._has_started, self._used_lately = False, sent
        taking_part, lacked, hooked = self._taking_part, self._lacked, []
        self._taking_part, self._lacked, site = {}, set(), ("backward", callsite.user_position())
        with internals.outside_user_modes():
            for member in self._unit.members:
                parameter, store, bit = (
                    member.parameter,
                    taking_part.get(member),
                    1 << member.number,
                )
                if used:  # also on a rank that has had no gradient at all
                    gradients.note_mean(parameter)
                if store is not None:
                    store.set_pending_work(None)
                    if sent & bit:
                        gradients.mark_reduced(store, channel.meetings, site)
                    elif (
                        member in lacked
                        and not store.digest.version
                        and _is_on(parameter.grad, store)
                    ):
                        parameter.grad = None
                if used & bit and internals.post_accumulate_hooks(parameter):
                    hooked.append(parameter)
        return functools.partial(_run_hooks, hooked)

    def abandon(self) -> None:
        for store in self._taking_part.values():
            if store.pending_work is not None:  # or else it has been zeroed since
                store.set_pending_work(gradients.refuse_incomplete)
        self._taking_part, self._lacked, self._held, self._has_started = {}, set(), 0, False

    def _take_part(self, member: Member) -> Storage:
        parameter = member.parameter
        if (gradient := internals.get_grad(parameter)) is None:
            self._lacked.add(member)
        elif (
            (store := self._taking_part.get(member))
            and store.pending_work
            and _is_on(gradient, store)
        ):
            return store
        if parameter._window is not member.window or not gradients.can_accept(parameter):
            return _scratch(member)
        store = gradients.gradient_of(parameter)._store
        if store.pending_work is gradients.refuse_incomplete:
            return _scratch(member)
        self._taking_part[member] = store
        return store

    def _choose(self, members: list[Member]) -> list[Member]:
        with internals.without_torch_functions():
            trained = [m for m in members if m.parameter.requires_grad]
        return [m for m in trained if not gradients.is_deferred(m.parameter)]

    def _group(self, members: list[Member]) -> list[_Group]:
        kinds: dict[tuple[int, torch.dtype, torch.dtype], list[Member]] = {}
        for member in members:
            own = member.store.dtype
            dtype = (self._dtype or member.compute_dtype or own) if own.is_floating_point else own
            kinds.setdefault((member.sharding.key, own, dtype), []).append(member)
        groups = []
        for (_, own, dtype), alike in kinds.items():
            cuts = [layout_for(m.window, m.cuts, own)[1] for m in alike]
            section = self._unit.layout.section_of[alike[0].store]
            plan = Plan(alike[0].sharding.row_channel(), cuts, dtype, section.device)
            groups.append(_Group(alike, plan, section.offload))
        return groups

    def _replicas(self) -> list[Storage]:
        """They are never gathered, so this is where a difference between them comes to light."""
        return [m.store for m in self._chosen if m.sharding.shards == 1 and not m.is_gathered]


def _scratch(member: Member) -> Storage:
    """Takes the place of a gradient that cannot take part, since the other ranks expect one."""
    return allocate(member.store, member.window, is_numbered=False)._store


def _is_on(gradient: object, store: Storage) -> bool:
    return isinstance(gradient, Sharded) and gradient._store is store


def _run_hooks(parameters: list[Sharded]) -> None:
    for parameter in reversed(parameters):
        gradients.run_post_accumulate_hooks(parameter)
