"""Choosing the rank that steps each tensor (its owner), and moving batches there and back.

See [Note: owners] in __init__.py.
"""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardtensor.comm import transport
from shardtensor.comm.sharding import Sharding
from shardtensor.layout import Cuts

# The most bytes of weights that an owner receives at once, unless one tensor is larger.
BATCH_BYTES = 64 << 20

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def cost_of(shape: torch.Size) -> int:
    """The work of multiplying a matrix by its transpose, which is what these optimizers do."""
    numel = shape.numel()
    return numel * min(shape[0], numel // shape[0]) if shape and numel else 1


def no_loads(ranks: int) -> Any:
    """The ranks' initial work: fractions that break ties so as to spread owners over hosts."""
    return np.arange(ranks) * _GOLDEN_RATIO % 1


def choose_owner(loads: Any, shape: torch.Size) -> int:
    """Give a tensor to the rank with the least work. Call this for the costliest tensors first."""
    index = int(loads.argmin())
    loads[index] += cost_of(shape)
    return index


def split(owners: Sequence[int], sizes: Sequence[int]) -> list[list[int]]:
    """The positions of the tensors in each batch, given their owners and their bytes."""
    batches: dict[int, list[int]] = collections.defaultdict(list)
    latest: dict[int, tuple[int, int]] = {}
    for position, (owner, size) in enumerate(zip(owners, sizes, strict=True)):
        number, used = latest.get(owner, (0, 0))
        if used and used + size > BATCH_BYTES:
            number, used = number + 1, 0
        latest[owner] = number, used + size
        batches[number].append(position)
    return list(batches.values())


class Route:
    """How flat tensors of one dtype, on one mesh and device, travel to their owners and back.

    A row of the mesh is a group of ranks that hold one copy of the tensors between them. Under HSDP
    there are several rows, and a column is the ranks that hold the same shard.

    Each direction is one all-to-all within a row, so the number of Python calls does not grow with
    the mesh. An owner gathers from its own row, and the columns pass its result on to the other
    rows.
    """

    def __init__(self, sharding: Sharding, cuts: Sequence[Cuts], owners: Sequence[int]) -> None:
        self._sharding, index = sharding, sharding.require_member("a parameter")
        places = [(sharding.row_of(rank)[0], sharding.index_of(rank)) for rank in owners]
        # The tensors by their owner's row and shard, and the lengths of this rank's parts of them.
        self._order = sorted(range(len(cuts)), key=places.__getitem__)
        self._lengths = [len(range(*cuts[i].span(index))) for i in self._order]
        self._in_row = [i for i in self._order if places[i][0] == sharding.row[0]]
        self._start, self._to_owners = 0, [0] * sharding.shards
        for i, length in zip(self._order, self._lengths, strict=True):
            row, shard = places[i]
            self._start += length * (row < sharding.row[0])
            self._to_owners[shard] += length * (row == sharding.row[0])  # type: ignore[index]
        # The tensors that this rank owns, and how much of each of them each shard has.
        self.own = [i for i in self._in_row if owners[i] == sharding.rank]
        table = np.array([cuts[i].lengths() for i in self.own], int).reshape(-1, sharding.shards)
        self._from_shards = table.sum(0).tolist()
        self._by_tensor, self._by_shard = table.tolist(), table.T.flatten().tolist()

    def collect(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """The `own` tensors, whole and in new memory, given this rank's part of every tensor."""
        sent = torch.cat([parts[0][:0], *(parts[i] for i in self._in_row)])
        arrived = sent.new_empty(sum(self._from_shards))
        self._exchange(arrived, sent, self._from_shards, self._to_owners)
        del sent
        if (count := len(self.own)) <= 1:
            return [arrived] * count
        pieces = arrived.split_with_sizes(self._by_shard)
        return [torch.cat(pieces[n::count]) for n in range(count)]

    def spread(self, wholes: Sequence[Tensor], like: Tensor) -> list[Tensor]:
        """Reverse `collect`: return this rank's part of every tensor, with the type of `like`."""
        if len(wholes) <= 1:
            sent = wholes[0] if wholes else like.new_empty(0)
        else:
            pieces = map(Tensor.split_with_sizes, wholes, self._by_tensor)
            sent = torch.cat([*itertools.chain.from_iterable(zip(*pieces, strict=True))])
        has_columns = self._sharding.copies > 1
        parts = (like.new_zeros if has_columns else like.new_empty)(sum(self._lengths))
        arrived = parts.narrow(0, self._start, sum(self._to_owners))
        self._exchange(arrived, sent, self._to_owners, self._from_shards)
        if has_columns and parts.numel():  # only one row is not zero, so summing bytes is exact
            column = self._sharding.column_channel()
            transport.all_reduce(column, [parts.view(torch.uint8)], _purpose)()
        found = dict(zip(self._order, parts.split_with_sizes(self._lengths), strict=True))
        return [found[i] for i in range(len(found))]

    def _exchange(self, arrived: Tensor, sent: Tensor, ins: list[int], outs: list[int]) -> None:
        if self._sharding.shards == 1:
            arrived.copy_(sent)
        elif self._in_row:
            transport.all_to_all(self._sharding.row_channel(), arrived, sent, ins, outs, _purpose)()


def _purpose() -> str:
    return "move tensors for a WholeTensorOptimizer"
