"""`Storage`: the flat memory behind sharded tensors, of which this rank holds one range.

Tensors are windows (shape, strides, offset) on a storage, and its cuts say which range each rank
holds: see [Note: windows and cuts] in `layout.py`. Until it is materialized, a storage has only
`contents`, a log of its writes: see [Note: deferred contents] in `deferred/__init__.py`. Its digest
is a hash of those writes, which the ranks compare. For jobs, sections, private copies and the shard
server, see [Note: acting alone] in `comm/rounds.py`.
"""

import contextlib
import enum
import sys
import threading
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.comm import callsite
from shardtensor.comm.sharding import Sharding
from shardtensor.comm.trace import format_bytes
from shardtensor.deferred import evaluate, writes
from shardtensor.deferred.writes import Contents
from shardtensor.errors import UnsupportedError
from shardtensor.layout import Cuts, Piece, Window
from shardtensor.tensor import building, digest, pages
from shardtensor.tensor.digest import Digest
from shardtensor.tensor.served import Shard
from shardtensor.tensor.write_checks import WriteChecks, read_write_checks

# Past this many logged writes, as in a loop over rows, the storage is materialized.
_LONGEST_LOG = 256
# A storage is materialized rather than let its log keep more bytes of plain sources alive.
_MOST_SOURCE_BYTES = 1 << 20
# Torch accepts both "cpu" and "cpu:0", but reports a tensor's device as "cpu".
_CPU, _FIRST_CPU = torch.device("cpu"), torch.device("cpu", 0)

# Stands for a job's serial while a new storage has no number, and no job has been queued for it.
NO_JOB_YET = -1


class _Thread(threading.local):
    # The queued job that this thread is running.
    job: Any = None


running = _Thread()


def write_position() -> tuple[Any, int]:
    """Return the place in the script that asked for the write that is now being made."""
    return running.job.position if running.job else callsite.user_position(3)


class Membership(Protocol):
    """A storage's link to its unit, the parameters that a wrapped model gathers together."""

    def drop_plan(self) -> None:
        """Discard the unit's cached gather plan, since this storage is about to change."""


class Role(enum.Enum):
    RESULT = "computed from another"
    PARAMETER = "a parameter's own"
    GRADIENT = "a mean over the ranks"
    OWN_GRADIENT = "this rank's sum, in `whole`; see [Note: deferred averaging]"
    # These two are not sharded yet ("unplaced"). They are cut when they become a parameter.
    UNREAD = "stands for values in a file"
    PLACEHOLDER = "stands for a plain tensor; see [Note: placeholders]"


class Storage:
    # The accelerator that computes with storages that are offloaded to the CPU, if any are.
    offloaded_from: ClassVar[torch.device | None] = None
    # A tensor with no memory whose torch storage all our tensors share, so torch sees them alias.
    anchor: Tensor | None = None
    # A weak reference to the storage's first tensor, if that was made without an anchor.
    first: Callable[[], Tensor | None] | None = None
    # A cache for `gradients.allocate`: a window, its gradient's window, and an empty storage.
    gradient_template: "tuple[Window, Window, Storage] | None" = None
    # The mesh's `Queue`, if other ranks share the storage, and the number by which all know it.
    queue: Any = None
    number: int | None = None
    # The serials of the last queued job that writes to it and of the last that uses it, or 0.
    last_writer = last_use = 0
    # A hash of the script's call stack that made the storage, if its making was queued.
    site: int | None = None
    # The section that made it. If it is freed while that is open, no other rank will read it.
    section: Any = None
    # This rank's `private.Copy`, if it has made or changed the storage alone.
    private: Any = None
    # Whether it belongs to a weight under our DDP class, or was computed from one.
    is_under_ddp = False
    # For a deferred parameter: a token that it shares with its copies. Otherwise None.
    family: object = None
    # Whether its memory, on the host, is pinned.
    is_pinned = False
    # On an accelerator: an event recorded after the kernels that first filled the memory.
    _fill_event: Any = None
    # Names the parameter that owns this storage, or that it was computed from.
    label: str | Callable[[], str] = "a sharded tensor"
    role = Role.RESULT
    # A hash of the sharding and the cuts: equal for storages that are divided alike.
    form: int
    # Whether what is computed from this storage is deferred as well, rather than filling it.
    lazy = False
    # All values, inside gathered() or under no_sync(). Otherwise this rank's range is in `buffer`
    # or, if it has no memory yet, in `contents`.
    whole: Tensor | None = None
    # Set while newer values are elsewhere, as in an unreduced gradient. A read calls it first.
    pending_work: "Callable[[Storage], None] | None" = None
    membership: Membership | None = None
    # Whether the user has been given this rank's memory, and so may write to it undetected.
    is_exposed = False
    # The version at which all values were last set to zero.
    zeroed_at = -1
    # Tells whether the plain tensor that this storage was cut from has been written to since.
    source_has_changed: Callable[[], bool] | None = None
    # The checks for uncounted writes whose results are still unread. See `write_checks.py`.
    write_checks: WriteChecks = ()

    def __init__(
        self,
        sharding: Sharding,
        cuts: Cuts,
        dtype: torch.dtype,
        device: torch.device,
        identity: int,
        local: Tensor | None = None,
        *,
        is_numbered: bool = True,
    ) -> None:
        self.dtype = dtype
        self.device = _CPU if device == _FIRST_CPU else device
        self.digest = Digest(identity)
        self._contents: Contents | None = None
        self.queue = sharding.queue
        self.recut(sharding, cuts, local)
        if self.queue is not None and is_numbered:
            self.queue.admit(self)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.number is not None and not is_finalizing():
            has_no_readers = self.section is not None and self.section.is_open
            is_needed = self.sharding.shards > 1 and not has_no_readers
            self.queue.registry.remove(self.number, self.part() if is_needed else None)

    @staticmethod
    def for_window(
        window: Window, sharding: Sharding, device: torch.device, identity: int
    ) -> "Storage":
        """An unwritten storage that a window spans, cut by rows if it has any."""
        if not window.has_rows:
            sharding = sharding.replicated
        cuts = layout.row_cuts(window, sharding.shards)
        return Storage(sharding, cuts, window.dtype, device, hash((identity, window.key)))

    def derive(
        self,
        cuts: Cuts,
        dtype: torch.dtype,
        device: torch.device,
        origin: int,
        local: Tensor | None = None,
    ) -> "Storage":
        """A storage on the same ranks, for something that is computed from this one."""
        identity = hash((self.digest.identity, origin))
        storage = Storage(self.sharding, cuts, dtype, device, identity, local)
        storage.label, storage.lazy = self.label, self.lazy and not self.is_materialized
        storage.is_under_ddp = self.is_under_ddp
        if self.is_unplaced:
            storage.role, storage.family = self.role, self.family
            storage.lazy |= self.family is not None
        return storage

    def with_identity(self, identity: int) -> "Storage":
        """Copy this empty, unnumbered storage. That is quicker than constructing one."""
        storage = Storage.__new__(Storage)
        storage.__dict__ = self.__dict__.copy()
        storage.digest = Digest(identity)
        return storage

    def recut(self, sharding: Sharding, cuts: Cuts, local: Tensor | None) -> None:
        """Change the sharding and cuts. `local` has the new range's values, or None if deferred."""
        form = hash((sharding.key, cuts.key))
        if self.membership is not None and form != self.form:
            self.membership.drop_plan()
        self.sharding, self.cuts, self.numel, self.form = sharding, cuts, cuts.numel, form
        self.start, self.stop = layout.span_of(cuts, sharding.index)
        self._local, self.gradient_template = local, None
        if sharding.queue is not self.queue:
            if self.number is not None:
                self.queue.registry.remove(self.number, None)
            self.queue, self.number = sharding.queue, None
            if self.queue is not None:
                self.queue.admit(self)

    def take_copy_of(self, other: "Storage", memory: Tensor | None = None) -> None:
        """Copy the values of `other` into new memory, or share its log if it has no memory."""
        if other.is_materialized:
            with internals.outside_user_modes():
                local = other.local.clone() if memory is None else memory.copy_(other.local)
                self.recut(self.sharding, self.cuts, local)
        self._contents = other._contents
        self.digest.copy_from(other.digest, self.number or self.digest.serial)

    # Queued jobs, and what other ranks see

    def settle(self, *, to_write: bool = False) -> None:
        """Run the queued jobs that write to this storage or, with `to_write`, that use it."""
        if (self.last_use if to_write else self.last_writer) and running.job is None:
            self.queue.settle(self, to_write=to_write)

    def take_shard_of(self, other: "Storage") -> None:
        """Take over the shard, number and digest of `other`, which is left with no values."""
        for store in (self, other):
            store.drop_plan()
        self.recut(other.sharding, other.cuts, other.buffer)
        self.digest, self.number, self._fill_event = other.digest, other.number, other._fill_event
        self.source_has_changed = None
        self.queue.registry.hand_over(self.number, self)
        other.digest, other.number = Digest(self.digest.identity), None
        other.recut(other.sharding, other.cuts, None)
        self.digest.count_write()

    def part(self) -> Shard:
        """Return what the shard server sends. Safe while another thread fills the memory."""
        contents, local = self._contents, self._local
        if local is None and contents is None:
            contents = Contents(self.numel, self.dtype, self.device)
        return Shard(
            local, contents, self.start, self.form, self.digest, self._fill_event, self.queue
        )

    @property
    def has_tensors(self) -> bool:
        return self.anchor is None or internals.tensors_on_memory_of(self.anchor) > 1

    @property
    def is_held_by_user(self) -> bool:
        """Whether the script holds this rank's memory, and so would notice a queued write."""
        local = self._local if self.is_exposed else None
        return local is not None and internals.tensors_on_memory_of(local) > 1

    # Where the values are

    @property
    def contents(self) -> Contents:
        if self._contents is None:
            self._contents = Contents(self.numel, self.dtype, self.device)
        return self._contents

    @property
    def is_materialized(self) -> bool:
        return not (self._local is None and self.whole is None and self.pending_work is None)

    @property
    def is_deferred(self) -> bool:
        """Whether what is computed from this storage should wait, rather than fill it."""
        return not self.is_materialized and (self.lazy or self.sharding.index is None)

    @property
    def is_unplaced(self) -> bool:
        return self.role is Role.UNREAD or self.role is Role.PLACEHOLDER

    @property
    def is_resident(self) -> bool:
        """Whether every rank of the mesh holds the whole storage: gathered, or replicated."""
        sharding = self.sharding
        return self.whole is not None or (sharding.shards == 1 and sharding.index is not None)

    @property
    def resident(self) -> Tensor:
        return self.local if self.whole is None else self.whole

    def read(self, *, can_wait: bool = True) -> Tensor:
        """Return this rank's range as a flat tensor, with every write applied.

        An optimizer's step passes `can_wait=False`, so that the host does not wait for the device.
        Write checks that have not finished are then read later.
        """
        if running.job is not None:  # the checks were made when it was queued
            return self.buffer
        if self.last_writer:
            self.settle()
        if self.write_checks:
            read_write_checks(self, can_wait)
        if self.whole is not None:
            return self.whole[self.start : self.stop]
        is_usual = not (self.pending_work or self.source_has_changed or self.private)
        if is_usual and self._local is not None:
            return self._local
        self.require_current()
        return self.buffer if self.private is None else self.private.values[self.start : self.stop]

    local = property(read)

    def require_current(self) -> None:
        if self.has_lost_a_write:
            raise UnsupportedError(
                f"{self.name} was given the memory of another tensor, which has been written to "
                "since. In one process the two would share that memory, but a sharded tensor "
                "cannot. Write to the sharded tensor itself, or give it a `.clone()` of the other."
            )
        self.run_pending_work()

    @property
    def buffer(self) -> Tensor:
        """This rank's memory, filled if need be, without running queued jobs or `pending_work`."""
        if self._local is None:
            with self.queue.lock if self.queue else contextlib.nullcontext():
                if self._local is None:  # the shard server may have just filled it, for a job
                    self._fill()
        return self._local  # type: ignore[return-value]

    def _fill(self) -> None:
        memory = self.allocate(self.stop - self.start, populate=True)
        evaluate.fill_range(self.contents, memory, self.start)
        if self.queue is not None and not memory.is_cpu:
            self._fill_event = torch.accelerator.current_stream(self.device).record_event()
        self._local, self._contents = memory, None
        building.now.on_fill(memory.nbytes)

    @property
    def own_buffer(self) -> Tensor | None:
        """This rank's memory, or None if it has none yet. Safe to read from any thread."""
        return self._local

    @property
    def has_lost_a_write(self) -> bool:
        return self.source_has_changed is not None and self.source_has_changed()

    def materialize(self) -> Tensor:
        return self.local

    def run_pending_work(self) -> None:
        if self.pending_work is not None:
            self.pending_work(self)

    def set_whole(self, whole: Tensor | None) -> None:
        self.drop_plan()
        self.whole = whole

    def drop_plan(self) -> None:
        if self.membership is not None:
            self.membership.drop_plan()

    def allocate(
        self, numel: int, dtype: torch.dtype | None = None, *, populate: bool = False
    ) -> Tensor:
        """New memory on this storage's device. Pass `populate` if all of it will be written."""
        with internals.outside_user_modes():
            place: Any = {"device": self.device, "pin_memory": self.is_pinned}
            buffer = torch.empty(numel, dtype=dtype or self.dtype, **place)
            return pages.populate(buffer) if populate else buffer

    # Windows

    def cuts_for(self, window: Window) -> Cuts | None:
        """Return the cuts in units of `window.dtype`, or None if operators on it must gather."""
        if not window.nested or window.conj or window.neg or self.whole is not None:
            return None
        if window.dtype is self.dtype:
            return self.cuts
        return layout.rescale(self.cuts, self.dtype.itemsize, window.dtype.itemsize)

    def pieces(self, window: Window) -> tuple[Piece, ...]:
        """This rank's pieces of a window that `cuts_for` accepts."""
        if (self.last_writer or not self.is_materialized) and self.sharding.index is not None:
            self.materialize()  # even with no pieces here, so that all ranks stay in one state
        size, new_size = self.dtype.itemsize, window.dtype.itemsize
        return layout.pieces(window, self.start * size // new_size, self.stop * size // new_size)

    def view(self, window: Window) -> Tensor:
        """A plain view of a window that lies inside this rank's range."""
        return layout.view_in(window, self.local, self.start)

    # Writes

    def expose(self) -> None:
        """Note that the user is being given this rank's memory, and may write to it."""
        self.settle(to_write=True)
        self.is_exposed = True

    def can_log_write_from(self, *sources: Tensor) -> bool:
        """Whether a write from plain tensors should be logged, which keeps them alive."""
        held = self._contents.kept_bytes if self._contents else 0
        is_small = held + sum(source.nbytes for source in sources) <= _MOST_SOURCE_BYTES
        # A rank outside the mesh needs the log, to compute any values that a constructor reads.
        is_wanted = building.now.is_lazy or (self.sharding.index is None and building.now.ranks)
        return not self.is_materialized and is_small and bool(is_wanted or self.is_unplaced)

    def write(self, write: writes.Write, *, can_wait: bool = True) -> None:
        """Apply a write now, or log it until the first read. Call `record` first."""
        if isinstance(write, writes.Fill) and write.window.covers(self.numel, self.dtype):
            self.zeroed_at = self.digest.version if write.value == 0 else -1
        if can_wait and not self.is_materialized:
            contents = self.contents
            if self.is_deferred or contents.length < _LONGEST_LOG:
                self._contents = contents.after(write)
                self.limit_logged_sources()
                return
        evaluate.apply(write, self.local, self.start)

    def limit_logged_sources(self) -> None:
        """Materialize this rank's range if its log keeps too many bytes of sources alive."""
        if (
            self._contents
            and self._contents.kept_bytes > _MOST_SOURCE_BYTES
            and not self.is_unplaced
        ):
            self.materialize()

    def add(self, part: Tensor) -> None:
        """Add `part` to this rank's range. An unwritten storage takes `part` as its memory."""
        if self._local is None and not (self._contents and self._contents.length):
            self._local = part
        else:
            self.buffer.add_(part)

    def record(self, op: object, window: Window, operands: int, *, replaces: bool = False) -> None:
        """Add a write to the digest. `replaces` says that it does not depend on the old values."""
        self.settle(to_write=True)
        if replaces and window.numel == self.numel and window.covers(self.numel, self.dtype):
            self.restart(0)
        elif replaces and window.dtype is self.dtype:
            self.digest.overwrite_part(window)
        change = hash((digest.of_name(op), window.key, operands))
        self.digest.add(change, (op, write_position()))

    def restart(self, value: int, contents: Contents | None = None) -> None:
        """Forget the old values, and go on from a digest that the ranks are known to share."""
        self.digest.restart(value)
        self._contents, self.source_has_changed, self.write_checks = contents, None, ()
        if self.sharding.index is None:
            self._local = None
        self.pending_work = None

    def fill_from(self, plain: Tensor, window: Window, *, share: bool = False) -> None:
        """Take the first values from this rank's copy of a plain tensor."""
        self.digest.begin_with(digest.of_values(plain), self.numel, write_position())
        can_share = self.is_resident and plain.device == self.device and spans_its_memory(plain)
        if can_share and window.dense and (share or not building.now.is_lazy):
            self.recut(self.sharding, self.cuts, plain.detach().as_strided((self.numel,), (1,)))
        else:
            can_wait, source = self.can_log_write_from(plain), plain.detach()
            # Clone a view of something larger, so that the log does not keep the rest alive.
            is_part = can_wait and not spans_its_memory(plain)
            self.copy_in(window, source.clone() if is_part else source, can_wait=can_wait)

    def copy_in(self, window: Window, source: Tensor | writes.View, *, can_wait: bool) -> None:
        """Write the first values. Gaps get zeros, since they are gathered and saved too."""
        if not window.dense:
            self.write(writes.Fill(Window.flat(0, self.numel, self.dtype), 0))
        self.write(writes.Copy(window, source), can_wait=can_wait)

    @property
    def name(self) -> str:
        label = self.label if isinstance(self.label, str) else self.label()
        if self.role in (Role.GRADIENT, Role.OWN_GRADIENT):
            return f"the gradient of {label}"
        is_own = self.role is Role.PARAMETER or label is Storage.label
        return label if is_own else f"a tensor made from {label}"

    def describe(self) -> str:
        return f"{self.name} ({format_bytes(self.numel * self.dtype.itemsize)})"


def spans_its_memory(plain: Tensor) -> bool:
    """Whether a plain tensor covers all of its memory, so that holding it wastes nothing."""
    numel = plain.untyped_storage().nbytes() // plain.itemsize
    return Window.of(plain).covers(numel, plain.dtype)
