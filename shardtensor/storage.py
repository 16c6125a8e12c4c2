"""One rank's range of a flat storage, with its pending writes and their digest.

[Note: pending writes]
More than half of the values that a typical model draws are overwritten before anyone reads
them. So a storage has no memory until its first read, and keeps the writes made until then in a
list; a write of the whole storage empties the list. A write is described in terms of the whole
storage, so a storage that is still pending can be cut anew, or given to other ranks, for free.
"""

import weakref
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from shardtensor import digest, internals, layout, pages
from shardtensor.comm import callsite
from shardtensor.comm.sharding import Sharding
from shardtensor.comm.trace import format_bytes
from shardtensor.comm.world import Ranks
from shardtensor.errors import UnsupportedError
from shardtensor.layout import Cuts, Piece, Window

# A loop that writes row by row should not build an endless list.
_MOST_PENDING = 256
# A lazy storage fills its own part, rather than keep all of a larger source alive on every rank.
_LARGEST_KEPT = 1 << 20
# Torch accepts both, and gives a tensor's device as the first.
_CPU, _FIRST_CPU = torch.device("cpu"), torch.device("cpu", 0)


class Write(Protocol):
    def __call__(self, buffer: Tensor, start: int) -> None:
        """Write to the flat `buffer`, which holds the storage from element `start` on."""


class Trainer(Protocol):
    """What `wrap()` does for a parameter that is used outside its unit."""

    # What forward sees the values as, and whether float activations are cast to meet them.
    compute_dtype: torch.dtype | None
    casts_inputs: bool

    def gather(self, store: "Storage", op: object) -> Tensor | None:
        """All of the storage, if a pass is running that can serve it."""

    def on_gradient_held(self, parameter: Tensor, gradient: "Storage") -> bool:
        """Whether the unit will see to the gradient that a parameter's `.grad` now holds."""


def zero(buffer: Tensor, start: int) -> None:
    buffer.zero_()


def replay(writes: Iterable[Write], buffer: Tensor, start: int) -> Tensor:
    with internals.outside_user_modes():
        for write in writes:
            write(buffer, start)
    return buffer


def copying(plain: Tensor, window: Window) -> Write:
    """The write that copies a plain tensor into a window of its shape."""
    source = plain.detach()

    def copy(buffer: Tensor, start: int) -> None:
        for piece in layout.pieces(window, start, start + len(buffer)):
            layout.lay(piece.window, buffer, start).copy_(source[piece.box])

    return copy


class Storage:
    # Inside `init(lazy=True)`, writes from plain tensors wait too, and hold on to their source.
    keep_sources: ClassVar[bool] = False
    # The ranks of the innermost `init()`.
    building_on: ClassVar[Ranks] = ()

    # Names the parameter that owns this storage, or that it was computed from.
    label: str | Callable[[], str] = "a sharded tensor"
    is_owned = False
    is_gradient = False
    # Whether it stands for values in a file, and has not been given to a mesh yet.
    is_unplaced = False
    # Whether it was left whole because a plain tensor shares its memory.
    has_plain_alias = False
    # Whether what is computed from this storage waits as well, rather than filling it.
    lazy = False
    # All of the storage, inside `gathered()`.
    whole: Tensor | None = None
    modifier_rank: int | None = None
    trainer_ref: "weakref.ref[Trainer] | None" = None
    # Brings the local buffer up to date, if something else has values that belong in it.
    arrival: "Callable[[Storage], None] | None" = None
    # This rank's whole gradient, still to be averaged and added.
    unreduced: Tensor | None = None
    # The last `state` that the ranks are known to share.
    agreed_state = 0
    # Tells apart the deep copies of one storage, whose gradients must not be mixed up.
    twin = 0
    copies = 0
    divergence_reported = False
    # How many writes there have been, and how many of them replaced everything.
    version = 0
    overwrites = 0

    _digest = 0
    _last_write: tuple[object, tuple[CodeType, int]] | None = None
    # The digest of the first values, and how many of them may be left. It is dropped once they
    # are all overwritten, since they may have been uninitialised memory.
    _first_values = 0
    _first_values_left = 0
    # Shares its write count with the plain tensor that this storage was cut from.
    _witness: tuple[Tensor, int] | None = None

    def __init__(
        self,
        sharding: Sharding,
        cuts: Cuts,
        dtype: torch.dtype,
        device: torch.device,
        identity: int,
        local: Tensor | None = None,
    ) -> None:
        self.dtype = dtype
        self.device = _CPU if device == _FIRST_CPU else device
        self.identity = identity
        self.pending: list[Write] = []
        self.recut(sharding, cuts, local)

    @staticmethod
    def for_window(
        window: Window, sharding: Sharding, device: torch.device, identity: int
    ) -> "Storage":
        """An unwritten storage for a dense window, cut by rows. A scalar has none to cut by."""
        if not window.shape:
            sharding = sharding.replicated
        identity = hash((identity, window.key))
        cuts = layout.row_cuts(window, sharding.shards)
        return Storage(sharding, cuts, window.dtype, device, identity)

    def derive(
        self,
        cuts: Cuts,
        dtype: torch.dtype,
        device: torch.device,
        origin: int,
        local: Tensor | None = None,
    ) -> "Storage":
        """A storage on the same ranks, for something that is computed from this one."""
        storage = Storage(self.sharding, cuts, dtype, device, hash((self.identity, origin)), local)
        storage.label, storage.is_unplaced = self.label, self.is_unplaced
        storage.lazy = self.lazy and self._local is None
        return storage

    def recut(self, sharding: Sharding, cuts: Cuts, local: Tensor | None) -> None:
        """Hold another range. The caller brings its values, unless they are all still pending."""
        self.sharding = sharding
        self.cuts = cuts
        self.numel = cuts.numel
        # Equal for storages of which each rank holds the same range.
        self.form = hash((sharding.key, cuts))
        self.start, self.stop = layout.span_of(cuts, sharding.index)
        self._local = local

    def copy(self) -> "Storage":
        """The same values in other memory. What is pending here stays pending there."""
        other = self.derive(self.cuts, self.dtype, self.device, digest.of_name("copy"))
        self.copies += 1
        other.twin = hash((self.twin, self.copies))
        if self.is_materialized:
            with internals.outside_user_modes():
                other._local = self.local.clone()
        else:
            other.pending = list(self.pending)
        other._digest = self.state
        return other

    @property
    def is_deferred(self) -> bool:
        """Whether what is computed from this storage should wait, rather than fill it."""
        return not self.is_materialized and (self.lazy or self.sharding.index is None)

    def can_keep(self, *sources: Tensor) -> bool:
        """Whether a write from plain tensors should wait, and hold on to them."""
        is_small = sum(source.nbytes for source in sources) <= _LARGEST_KEPT
        # A rank outside the mesh may have to compute what a constructor reads.
        is_wanted = self.keep_sources or (self.sharding.index is None and bool(self.building_on))
        return not self.is_materialized and is_wanted and is_small

    @property
    def is_materialized(self) -> bool:
        return self._local is not None or self.arrival is not None

    @property
    def trainer(self) -> Trainer | None:
        return self.trainer_ref() if self.trainer_ref else None

    @property
    def local(self) -> Tensor:
        """This rank's range as a flat tensor, with every write applied."""
        if self.whole is self._witness is self.arrival is None and self._local is not None:
            return self._local
        if self.whole is not None:
            return self.whole[self.start : self.stop]
        self._check_witness()
        if self.arrival is not None:
            self.arrival(self)
        if self._local is None:
            buffer = self.allocate(self.stop - self.start, populate=True)
            self._local = replay(self.pending, buffer, self.start)
            self.pending = []
        return self._local

    @property
    def settled(self) -> Tensor | None:
        """The local buffer, if it is there and nothing else needs attention first."""
        return self._local if self.whole is self._witness is self.arrival is None else None

    def materialize(self) -> Tensor:
        return self.local

    @property
    def is_resident(self) -> bool:
        """Whether all of the storage is on this rank, on every rank of its mesh."""
        sharding = self.sharding
        return self.whole is not None or (sharding.shards == 1 and sharding.index is not None)

    @property
    def resident(self) -> Tensor:
        return self.local if self.whole is None else self.whole

    def allocate(
        self, numel: int, dtype: torch.dtype | None = None, *, populate: bool = False
    ) -> Tensor:
        """New memory on this storage's device. Pass `populate` if all of it will be written."""
        with internals.outside_user_modes():
            buffer = torch.empty(numel, dtype=dtype or self.dtype, device=self.device)
            return pages.populate(buffer) if populate else buffer

    def cuts_for(self, window: Window) -> Cuts | None:
        """The cuts in the elements of `window`, or None if local rules cannot work on it."""
        if not window.nested or window.conj or window.neg or self.whole is not None:
            return None
        if window.dtype.itemsize == self.dtype.itemsize:
            return self.cuts
        return layout.rescale(self.cuts, self.dtype.itemsize, window.dtype.itemsize)

    def pieces(self, window: Window) -> tuple[Piece, ...]:
        """This rank's pieces of a window that `cuts_for` accepts."""
        size, new_size = self.dtype.itemsize, window.dtype.itemsize
        return layout.pieces(window, self.start * size // new_size, self.stop * size // new_size)

    def view(self, window: Window) -> Tensor:
        """A plain view of a window that lies inside this rank's range."""
        return layout.lay(window, self.local, self.start)

    def write(self, write: Write, *, can_wait: bool = True) -> None:
        """Apply a write that `record` has been told of, now or at the first read."""
        has_room = self.is_deferred or len(self.pending) < _MOST_PENDING
        if not self.is_materialized and self.whole is None and can_wait and has_room:
            self.pending.append(write)
        else:
            write(self.local, self.start)

    def add(self, part: Tensor) -> None:
        """Add to this rank's range. If that is still all zeros, `part` becomes its memory."""
        if self._local is None and self.pending == [zero]:
            self._local, self.pending = part, []
            return
        arrival, self.arrival = self.arrival, None
        self.local.add_(part)
        self.arrival = arrival

    def record(
        self,
        op: object,
        window: Window,
        operands: int,
        *,
        replaces: bool = False,
    ) -> None:
        """Add a write to the digest. It `replaces` if it does not depend on the old values."""
        self.version += 1
        self._last_write = op, callsite.user_position(4)
        if replaces and window.numel == self.numel and window.covers(self.numel, self.dtype):
            self.forget_values()
        elif replaces:
            self._first_values_left -= window.numel
        self._digest = hash((self._digest, digest.of_name(op), window.key, operands))

    def record_in_list(self, last_write: tuple[object, Any], operands: int) -> None:
        """`record` for one of many whole storages in a call. `operands` covers the operator."""
        self.version += 1
        self._last_write, self._digest = last_write, hash((self._digest, operands))

    def forget_values(self) -> None:
        self.overwrites += 1
        self._digest = self._first_values_left = 0
        self._witness = self.unreduced = self.arrival = None
        self.divergence_reported = False
        self.pending = []
        if self.sharding.index is None:
            self._local = None

    def restart_digest(self, state: int) -> None:
        """Go on from values that the ranks are known to agree on."""
        self.forget_values()
        self.version += 1
        self._digest = state

    def fill_from(self, plain: Tensor, window: Window, *, share: bool = False) -> None:
        """Take the first values from this rank's copy of a plain tensor."""
        self._first_values, self._first_values_left = digest.of_values(plain), window.numel
        self._last_write = "taking its first values", callsite.user_position()
        if (
            self.is_resident
            and (share or not self.keep_sources)
            and plain.device == self.device
            and is_whole_memory(plain)
        ):
            self._local = plain.detach().as_strided((self.numel,), (1,))
            return
        self.write(copying(plain, window), can_wait=self.can_keep(plain))

    def watch_former_alias(self, plain: Tensor) -> None:
        """Raise on later reads if `plain` is written to, as one process would see that write."""
        if not plain.is_inference() and not (self.is_resident and is_whole_memory(plain)):
            witness = plain.detach()
            witness.data = plain.new_empty(0)  # keeps the write count and lets the memory go
            self._witness = witness, internals.write_count(witness)

    @property
    def has_lost_a_write(self) -> bool:
        witness = self._witness
        return witness is not None and internals.write_count(witness[0]) != witness[1]

    def _check_witness(self) -> None:
        if self.has_lost_a_write:
            raise UnsupportedError(
                f"{self.name} was cut from a plain tensor that has been written to since. In one "
                "process the two would share memory, but a sharded tensor cannot. Write to the "
                "sharded tensor itself, or give it a `.clone()` of the plain one."
            )

    @property
    def state(self) -> int:
        """Equal on ranks that have made the same writes."""
        if self._first_values_left > 0:
            return hash((self._digest, self._first_values))
        return self._digest

    @property
    def name(self) -> str:
        label = self.label if isinstance(self.label, str) else self.label()
        if self.is_gradient:
            return f"the gradient of {label}"
        return label if self.is_owned or label is Storage.label else f"a tensor made from {label}"

    def describe(self) -> str:
        return f"{self.name} ({format_bytes(self.numel * self.dtype.itemsize)})"

    def describe_writes(self) -> str:
        if self._last_write is None:
            return "no write"
        op, site = self._last_write[0], callsite.Site(*self._last_write[1])
        return (
            f"{self.version} write(s), digest {self.state & 0xFFFFFF:06x}; last {op}\n    at {site}"
        )


def is_whole_memory(plain: Tensor) -> bool:
    """Whether a plain tensor is all of its memory, so that keeping it keeps nothing else alive."""
    numel = plain.untyped_storage().nbytes() // plain.itemsize
    return Window.of(plain).covers(numel, plain.dtype)
