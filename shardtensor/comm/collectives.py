"""All-gathering and reduce-scattering several sharded tensors at once, with few copies.

[Note: padding]
An all-gather needs equal parts. A tensor's `Cuts`, its shard boundaries, are those of
`torch.chunk`, so the tensor is a contiguous range of a padded buffer of `shards x chunk` elements.
It is gathered straight into that buffer, and summed straight from it (`direct`). Two kinds of
tensor go another way. Small ones are `packed` into one table with a row for each rank, since each
tensor in a coalesced call adds latency. Those that few ranks hold, such as eight experts among 512
ranks, would be mostly padding, so each owner broadcasts its part (`by_owner`).
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from shardtensor import memory
from shardtensor.comm import transport
from shardtensor.comm.channel import Channel, Purpose
from shardtensor.comm.transport import Finish
from shardtensor.layout import Cuts

SMALL_NUMEL = 1 << 15
MOST_PADDING = 1 << 22
# In elements, so that any kernel finds a tensor as aligned as torch would allocate it.
_ALIGNMENT = 64


class Plan:
    """How tensors of one dtype travel among the ranks of a channel, and lie in one buffer."""

    def __init__(
        self, channel: Channel, cuts: Sequence[Cuts], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.channel, self.cuts, self.dtype, self.device = channel, cuts, dtype, device
        self.spans = [c.span(channel.index) for c in cuts]
        self.uses_sends = channel.size == 1 or transport.prefers_sends(channel, device)
        present = [i for i, c in enumerate(cuts) if c.numel]
        padded = [i for i in present if _is_worth_padding(cuts[i])] if channel.size > 1 else []
        small = [i for i in padded if cuts[i].numel <= SMALL_NUMEL and not cuts[i].skip]
        # Tensors of one-byte dtypes are not packed: the indexing kernels lack float8, among others.
        self.packed = small if len(small) > 1 and dtype.itemsize > 1 else []
        self.direct = [] if self.uses_sends else sorted(set(padded) - set(self.packed))
        self.by_owner = sorted(set(present) - {*self.direct, *self.packed})
        self.unpacked = [*self.direct, *self.by_owner]

        self.offsets, self.numel = [0] * len(cuts), 0
        for indices, is_padded in (
            (self.packed, False),
            (self.direct, True),
            (self.by_owner, False),
        ):
            for i in indices:
                self.numel = _aligned(self.numel)
                self.offsets[i] = self.numel + cuts[i].skip * is_padded
                self.numel += channel.size * cuts[i].chunk if is_padded else cuts[i].numel
        if self.packed:
            packed, spans = (
                tuple(cuts[i] for i in self.packed),
                [self.spans[i] for i in self.packed],
            )
            *columns, self._width = itertools.accumulate((c.chunk for c in packed), initial=0)
            self._gathered_places = _places_in_table(packed, _ALIGNMENT, device)
            self._summed_places = _places_in_table(packed, 1, device)
            # The indices of this rank's elements: in its row of the table, and in the buffer.
            self._own_lengths = [stop - start for start, stop in spans]
            self._own_columns = self._own_runs(columns)
            self._has_full_row = sum(self._own_lengths) == self._width
            self._own_places = self._own_runs(
                self.offsets[i] + self.spans[i][0] for i in self.packed
            )

    def gather(self, buffer: Tensor, parts: Sequence[Tensor], purpose: Purpose) -> Finish:
        """Start to fill a buffer of `numel` elements, given this rank's part of each tensor."""
        channel, finishes = self.channel, []
        unpacked = self.unpacked
        if channel.is_fake and self.by_owner:
            buffer.zero_()  # nothing will arrive, and an initialiser may test what it reads
        if unpacked:
            own = [self.own_part(buffer, i) for i in unpacked]
            memory.copy_each(own, [parts[i] for i in unpacked])
        wholes = [
            buffer.narrow(0, self.offsets[i] - self.cuts[i].skip, channel.size * self.cuts[i].chunk)
            for i in self.direct
        ]
        if self.packed:
            wholes.append(table := buffer.new_empty(channel.size * self._width))
        chunks = (whole.numel() // channel.size for whole in wholes)
        slots = [t.narrow(0, channel.index * n, n) for t, n in zip(wholes, chunks, strict=True)]
        if self.packed and self._has_full_row:
            slots[-1].copy_(torch.cat([parts[i] for i in self.packed]))
        elif self.packed:
            own_values = torch.cat([parts[i] for i in self.packed]).to(self.dtype)
            slots[-1].index_copy_(0, self._own_columns, own_values)
        tensors = [buffer.narrow(0, self.offsets[i], self.cuts[i].numel) for i in self.by_owner]
        if self.uses_sends and channel.size > 1 and (wholes or tensors):
            parcels = self._rows(wholes) + self._parcels(tensors)
            mine = [tensor for owner, tensor in parcels if owner == channel.index]
            sends = [(peer, tensor) for peer in self._peers() for tensor in mine]
            receives = [parcel for parcel in parcels if parcel[0] != channel.index]
            finishes.append(transport.swap(channel, self.device, sends, receives, purpose))
        if not self.uses_sends and wholes:
            finishes.append(transport.all_gather(channel, wholes, slots, purpose))
        if not self.uses_sends and tensors:
            finishes.append(transport.broadcast(channel, self._parcels(tensors), purpose))

        def finish() -> None:
            for arrive in finishes:
                arrive()
            if self.packed:
                places = self._gathered_places
                torch.index_select(table, 0, places, out=buffer.narrow(0, 0, places.numel()))

        return finish

    def sum(self, wholes: Sequence[Tensor], purpose: Purpose) -> Callable[[], list[Tensor]]:
        """Start to sum flat tensors over the ranks, without changing them.

        The returned function waits, and gives this rank's sums with the packed ones still in one
        tensor, so that the caller can scale or cast those at once. `parts` then splits them.
        """
        channel, inputs, finishes = self.channel, [], []
        for i in self.direct:
            cuts, whole = self.cuts[i], wholes[i].to(self.dtype)
            padding = channel.size * cuts.chunk - cuts.numel
            sides = cuts.skip, padding - cuts.skip
            inputs.append(torch.nn.functional.pad(whole, sides) if padding else whole)
        if self.packed:
            values = torch.cat([wholes[i] for i in self.packed]).to(self.dtype)
            places = self._summed_places
            inputs.append(
                values.new_zeros(channel.size * self._width).index_copy_(0, places, values)
            )
        sums: list[Tensor] = []
        by_owner = [wholes[i] for i in self.by_owner]
        if self.uses_sends and (inputs or by_owner):
            finishes.append(self._sum_by_sends(inputs, by_owner, sums, purpose))
        if not self.uses_sends and inputs:
            sums += [whole.new_empty(whole.numel() // channel.size) for whole in inputs]
            finishes.append(transport.reduce_scatter(channel, sums, inputs, purpose))
        if not self.uses_sends and by_owner:
            finishes.append(self._sum_by_owner(by_owner, sums, purpose))

        def finish() -> list[Tensor]:
            while finishes:
                finishes.pop(0)()
            return sums

        return finish

    def parts(self, sums: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """This rank's part of each tensor, from the results of `sum`."""
        found, rest = {}, iter(sums)
        for i in self.direct:
            (start, stop), cuts = self.spans[i], self.cuts[i]
            at = start + cuts.skip - self.channel.index * cuts.chunk if stop > start else 0
            found[i] = next(rest).narrow(0, at, stop - start)
        if self.packed:
            own = (
                next(rest) if self._has_full_row else next(rest).index_select(0, self._own_columns)
            )
            found.update(zip(self.packed, own.split_with_sizes(self._own_lengths), strict=True))
        found.update(zip(self.by_owner, rest, strict=True))
        return [
            found[i] if i in found else torch.empty(0, dtype=dtype, device=self.device)
            for i in range(len(self.cuts))
        ]

    def own_packed_parts(self, buffer: Tensor) -> Tensor:
        return buffer.index_select(0, self._own_places)

    def own_packed_spans(self) -> Iterable[tuple[int, int]]:
        """Where each packed tensor's part lies in `own_packed_parts`."""
        return itertools.pairwise(itertools.accumulate(self._own_lengths, initial=0))

    def own_part(self, buffer: Tensor, i: int) -> Tensor:
        start, stop = self.spans[i]
        return buffer.narrow(0, self.offsets[i] + start, stop - start)

    def _own_runs(self, starts: Iterable[int]) -> Tensor:
        return _runs(tuple(zip(starts, self._own_lengths, strict=False)), self.device)

    def _rows(self, tables: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
        """Each row of the table of small tensors, if there is one, with its owner."""
        return [parcel for table in tables for parcel in enumerate(table.chunk(self.channel.size))]

    def _parcels(self, tensors: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
        """Each nonempty shard of the `by_owner` tensors, with its owner."""
        return [
            (owner, tensor[slice(*span)])
            for i, tensor in zip(self.by_owner, tensors, strict=True)
            for owner in self.cuts[i].owners()
            if len(range(*(span := self.cuts[i].span(owner))))
        ]

    def _peers(self) -> list[int]:
        """The other ranks, starting with the next, so that all do not send to one rank first."""
        index, size = self.channel.index, self.channel.size
        return [(index + step) % size for step in range(1, size)]

    def _sum_by_owner(self, wholes: list[Tensor], sums: list[Tensor], purpose: Purpose) -> Finish:
        copies = [whole.to(self.dtype, copy=True) for whole in wholes]
        arrive = transport.reduce(self.channel, self._parcels(copies), purpose)

        def finish() -> None:
            arrive()
            pairs = zip(self.by_owner, copies, strict=True)
            sums.extend(copy[slice(*self.spans[i])].clone() for i, copy in pairs)

        return finish

    def _sum_by_sends(
        self, tables: list[Tensor], wholes: list[Tensor], sums: list[Tensor], purpose: Purpose
    ) -> Finish:
        channel, peers = self.channel, self._peers()
        if not peers:
            copies = [whole.to(self.dtype, copy=True) for whole in wholes]
            return lambda: sums.extend(copies)
        wholes = [whole.to(self.dtype) for whole in wholes]
        rows = self._rows(tables)
        own = [row for owner, row in rows if owner == channel.index]
        own += [t[slice(*self.spans[i])] for i, t in zip(self.by_owner, wholes, strict=True)]
        terms = [[torch.empty_like(part) for part in own] for _ in peers]
        sends = [parcel for parcel in rows + self._parcels(wholes) if parcel[0] != channel.index]
        receives = [(peer, term) for peer, row in zip(peers, terms, strict=True) for term in row]
        arrive = transport.swap(channel, self.device, sends, receives, purpose)

        def finish() -> None:
            arrive()
            for row in (own, *terms[1:]):
                torch._foreach_add_(terms[0], row)
            sums.extend(terms[0])

        return finish


def _is_worth_padding(cuts: Cuts) -> bool:
    padding = cuts.shards * cuts.chunk - cuts.numel
    return cuts.source is None and padding <= max(cuts.numel, MOST_PADDING)


def _aligned(numel: int, alignment: int = _ALIGNMENT) -> int:
    return -(-numel // alignment) * alignment


def forget_indices() -> None:
    """Clear the caches of index tensors, so that later plans allocate their own."""
    _runs.cache_clear()
    _places_in_table.cache_clear()


@functools.lru_cache(maxsize=512)
def _runs(runs: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    """The indices in ranges given as (start, length). Cached, since a model's blocks repeat."""
    return torch.cat([torch.arange(at, at + length, device=device) for at, length in runs])


@functools.lru_cache(maxsize=256)
def _places_in_table(cuts: tuple[Cuts, ...], alignment: int, device: torch.device) -> Tensor:
    """The index in the table of each element of the packed tensors. Cached like `_runs`."""
    width, column, places = sum(c.chunk for c in cuts), 0, []
    for position, c in enumerate(cuts, 1):
        length = c.numel if position == len(cuts) else _aligned(c.numel, alignment)
        elements = torch.arange(length, device=device).clamp_(max=c.numel - 1)
        places.append(elements // c.chunk * width + column + elements % c.chunk)
        column += c.chunk
    return torch.cat(places)
