"""Gathering a unit's storages into one buffer, and the next unit's meanwhile."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shardtensor import internals, layout, transfer
from shardtensor.comm.agreement import DIVERGENCE_REMEDY, agree
from shardtensor.comm.transport import Finish
from shardtensor.errors import DivergenceError
from shardtensor.layout import Window
from shardtensor.storage import Storage

_ALIGNMENT = 256
# The unit in use and the one being fetched, and one more for a gap between them.
_POOL_SIZE = 3


class Bundle:
    """Where the storages that have to be gathered lie in one buffer of bytes."""

    def __init__(self, stores: Iterable[Storage], is_root: bool) -> None:
        self.is_root = is_root
        self.places: dict[Storage, Window] = {}
        self.nbytes = 0
        for store in stores:
            if not store.is_resident and store not in self.places:
                dtype = store.compute_dtype or store.dtype
                start = self.nbytes // dtype.itemsize
                self.places[store] = Window.flat(start, start + store.numel, dtype)
                self.nbytes += (store.numel * dtype.itemsize // _ALIGNMENT + 1) * _ALIGNMENT
        self.stores = list(self.places)

    @property
    def key(self) -> int:
        """Equal on ranks that would gather the same values to the same places."""
        return hash(tuple((s.identity, s.state, place.key) for s, place in self.places.items()))

    def wholes(self, buffer: Tensor) -> dict[Storage, Tensor]:
        with internals.outside_user_modes():
            return {store: layout.lay(place, buffer) for store, place in self.places.items()}


class Gatherable(Protocol):
    name: str

    def bundle(self) -> Bundle: ...


class _Fetch(NamedTuple):
    stores: list[Storage]
    key: int
    buffer: Tensor
    finishes: list[Finish]

    def wait(self) -> Tensor:
        while self.finishes:
            self.finishes.pop(0)()
        return self.buffer


class Schedule:
    """What the units of one model share: the order they ran in last time, and work in flight."""

    def __init__(self) -> None:
        # The calls whose forward is running, and those that backward has reached.
        self.running: list[Any] = []
        self.reopened: list[Any] = []
        self.clock = 0
        # Checksums of storages that a forward wrote to through `.data`, by identity.
        self.written: dict[int, tuple[int, str]] = {}
        self.reduction: Finish | None = None
        # The callback that ends the running backward pass, for as long as the engine holds it.
        self.ending: weakref.ref[Finish] | None = None
        self._successors: dict[tuple[str, Gatherable], Gatherable] = {}
        self._last: tuple[str, Gatherable] | None = None
        self._ahead: _Fetch | None = None
        self._pool: list[Tensor] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Schedule, ()  # a copy of the model starts afresh

    def gather(self, unit: Gatherable, bundle: Bundle, phase: str) -> Tensor:
        """Gather a bundle, and start on the unit that followed this one last time."""
        if self._last is not None:
            self._successors[self._last] = unit
        self._last = phase, unit
        sharding = bundle.stores[0].sharding
        successor = self._successors.get(self._last, unit)
        following = None if successor is unit else successor.bundle()
        if following is not None and not (
            following.stores and following.stores[0].sharding.ranks == sharding.ranks
        ):
            following = None

        ahead, self._ahead = self._ahead, None
        is_ready = ahead is not None and (ahead.stores, ahead.key) == (bundle.stores, bundle.key)
        if ahead is not None:
            ahead.wait()
        written, self.written = self.written, {}
        plan = is_ready, following and following.key, written
        plans = agree(sharding.channel(), f"run {phase} of {unit.name}, with", bundle.stores, plan)
        _compare_writes([theirs[2] for theirs in plans])
        if ahead is None or not all(theirs[0] for theirs in plans):
            ahead = self._start(bundle, phase)
        if following is not None and all(theirs[1] == plan[1] for theirs in plans):
            self._ahead = self._start(following, phase)
        return ahead.wait()

    def finish_reduction(self) -> None:
        if self.reduction is not None:
            reduction, self.reduction = self.reduction, None
            reduction()

    def end_pass(self) -> None:
        """Nothing is fetched from one pass for the next: the weights may change in between."""
        if self._last is not None:
            self._successors.pop(self._last, None)
        ahead, self._ahead, self._last = self._ahead, None, None
        if ahead is not None:
            ahead.wait()
        self.finish_reduction()

    def _start(self, bundle: Bundle, op: str) -> _Fetch:
        buffer = self._allocate(bundle)
        wholes, groups = bundle.wholes(buffer), defaultdict(list)
        for store in bundle.stores:
            groups[store.sharding.key].append(store)
        finishes = [transfer.start_gather(g, [wholes[s] for s in g], op) for g in groups.values()]
        return _Fetch(bundle.stores, bundle.key, buffer, finishes)

    def _allocate(self, bundle: Bundle) -> Tensor:
        """Reuse host memory, which is slow to get fresh. A GPU's allocator does so itself."""
        first = bundle.stores[0]
        if bundle.is_root or first.device.type != "cpu":
            return first.allocate(bundle.nbytes, torch.uint8, populate=True)
        for memory in self._pool:
            if len(memory) == bundle.nbytes and internals.tensors_on_memory_of(memory) == 1:
                break
        else:
            memory = first.allocate(bundle.nbytes, torch.uint8, populate=True)
            self._pool = [*self._pool[1 - _POOL_SIZE :], memory]
        with internals.outside_user_modes():
            return memory.detach()


def _compare_writes(reports: list[dict[int, tuple[int, str]]]) -> None:
    seen: dict[int, int] = {}
    for report in reports:
        for identity, (checksum, name) in report.items():
            if seen.setdefault(identity, checksum) != checksum:
                raise DivergenceError(
                    f"In forward, the ranks have written different things to {name}. "
                    f"{DIVERGENCE_REMEDY}"
                )
