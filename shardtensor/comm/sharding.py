"""Which ranks hold a tensor, and which of them hold the same part."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from shardtensor import internals, memory
from shardtensor.comm import groups, launchers, process, world
from shardtensor.comm.channel import Channel, channel_of
from shardtensor.comm.world import Ranks
from shardtensor.errors import PlacementError, RankLostError, UsageError
from shardtensor.layout import Cuts, span_of

Mesh = DeviceMesh | dist.ProcessGroup

# A placeholder for the ranks of a process group that this rank is not in. Torch does not list them.
UNKNOWN_RANK = -1


class Sharding:
    """A mesh and its placements, seen as a grid of global ranks.

    Each row of the grid holds one whole copy, and each column holds one shard, as in HSDP.
    `members` are the mesh's ranks in its own order. A row runs along the mesh dimension
    `shard_dim`, and its ranks are `stride` apart in `members`.
    """

    def __init__(
        self, members: Ranks, shards: int, stride: int, mesh: Mesh | None, shard_dim: int | None
    ) -> None:
        self.members, self.shards, self.stride = members, shards, stride if shards > 1 else 1
        self.mesh = mesh
        self.shard_dim = shard_dim
        self.world = dist.group.WORLD
        self._is_presumed_single_process = groups.is_presumed_single_process()
        self.ranks = world.in_order(members)
        self.rank = world.rank()
        self.first_rank = members[0]
        # This rank's shard, or None outside the mesh.
        self.index = self.index_of(self.rank)
        self.row = self.row_of(self.rank)
        self.key = hash((members[0], members[-1], len(members), shards, self.stride))
        if isinstance(members, tuple):
            self.key = hash((self.key, members))
        # If this is the `replicated` form that scalars get: the sharding that the user asked for.
        self.sharded = self
        process.note_user(self)

    def index_of(self, rank: int) -> int | None:
        if rank not in self.members:
            return None
        return self.members.index(rank) // self.stride % self.shards

    def row_of(self, rank: int) -> Ranks:
        """The ranks that hold one copy together with `rank`, in the order of their shards."""
        if (index := self.index_of(rank)) is None:
            return ()
        first = self.members.index(rank) - index * self.stride
        return world.compress(self.members[first : first + self.shards * self.stride : self.stride])

    def column_of(self, index: int) -> Ranks:
        """The ranks that hold a shard."""
        block, first = self.shards * self.stride, index * self.stride
        if self.stride == 1:
            return world.compress(self.members[first::block])
        runs = (
            self.members[at : at + self.stride] for at in range(first, len(self.members), block)
        )
        return world.compress([rank for run in runs for rank in run])

    @property
    def copies(self) -> int:
        return len(self.members) // self.shards

    @property
    def holds_first_copy(self) -> bool:
        return self.index is not None and self.row[0] == self.first_rank

    def matches(self, other: "Sharding") -> bool:
        return self.key == other.key

    def span(self, cuts: Cuts, rank: int) -> tuple[int, int]:
        """The range of a storage that a global rank holds, given the storage's shard boundaries."""
        return span_of(cuts, self.index_of(rank))

    def require_member(self, name: str) -> int:
        if self.index is None:
            where = "other ranks" if UNKNOWN_RANK in self.ranks else world.describe(self.ranks)
            raise PlacementError(
                f"Rank {self.rank} holds no part of {name}, which lives on {where}. Read it on "
                "those ranks, or move it with shardtensor.shard()."
            )
        return self.index

    def channel(self, *, is_for_reading: bool = False) -> Channel:
        """The channel, our own connection, among all ranks of the mesh.

        Reading works after `destroy_process_group()` too, since each rank's shard server outlasts
        it.
        """
        if not (is_for_reading and "_channel" in vars(self) and self._channel.server):
            self._require_world()
        return self._channel

    @functools.cached_property
    def queue(self) -> Any:
        """The mesh's queue of operators. None outside the mesh, or if it has only one rank."""
        return self._channel.queue if self.index is not None and len(self.ranks) > 1 else None

    def row_channel(self) -> Channel:
        self._require_world()
        return self._row_channel

    def column_channel(self) -> Channel:
        self._require_world()
        return self._column_channel

    @functools.cached_property
    def _channel(self) -> Channel:
        return channel_of(self.ranks, self._users_group)

    @functools.cached_property
    def _row_channel(self) -> Channel:
        return channel_of(self.row, self._users_group)

    @functools.cached_property
    def _column_channel(self) -> Channel:
        assert self.index is not None
        return channel_of(self.column_of(self.index), self._users_group)

    @property
    def _users_group(self) -> dist.ProcessGroup | None:
        """The user's process group, from which our groups copy their timeout and options."""
        if isinstance(self.mesh, DeviceMesh):
            is_member = self.index is not None
            return self.mesh.get_group(self.shard_dim or 0) if is_member else None
        return self.mesh

    def _require_world(self) -> None:
        if self._is_presumed_single_process:
            launchers.require_still_single_process()
        if self.world is not dist.group.WORLD:
            raise RankLostError(
                "The process group that this tensor was sharded over has been destroyed, so only "
                "this rank's part (`.to_local()`) can be read. Call shardtensor.full_state_dict() "
                "or shardtensor.save() before destroy_process_group()."
            )

    @functools.cached_property
    def replicated(self) -> "Sharding":
        """The same mesh with a whole copy on every rank."""
        if self.shard_dim is None:
            return self
        copies = Sharding(self.members, 1, 1, self.mesh, None)
        copies.sharded, copies.world = self, self.world
        return copies

    def device_mesh(self, device_type: str) -> DeviceMesh:
        if isinstance(self.mesh, DeviceMesh):
            return self.mesh
        return _mesh_of_group(self.mesh or self.channel().world, device_type)

    def placements(self, tensor_dim: int | None) -> tuple[Placement, ...]:
        ndim = self.mesh.ndim if isinstance(self.mesh, DeviceMesh) else 1
        return tuple(
            Shard(tensor_dim) if d == self.shard_dim and tensor_dim is not None else Replicate()
            for d in range(ndim)
        )

    def __str__(self) -> str:
        ranks = f"{len(self.ranks)} rank{'s' * (len(self.ranks) > 1)}"
        if self.shard_dim is None:
            return f"replicated on {ranks}"
        return f"sharded over {ranks}" + (f" in {self.copies} copies" * (self.copies > 1))


def resolve(mesh: Mesh | None, placements: Sequence[Any] | None, device: torch.device) -> Sharding:
    """Check the user's mesh and placements, and start the default process group if need be."""
    if isinstance(mesh, int) and mesh == dist.GroupMember.NON_GROUP_MEMBER:
        return Sharding(world.compress([UNKNOWN_RANK]), 1, 1, None, 0)
    if mesh is not None and not isinstance(mesh, DeviceMesh | dist.ProcessGroup):
        raise UsageError(f"mesh must be a DeviceMesh or a process group, not {mesh!r}.")
    ndim = mesh.ndim if isinstance(mesh, DeviceMesh) else 1
    shard_dim = ndim - 1 if placements is None else _shard_dim(placements, ndim)
    groups.start_default_group(device)
    if isinstance(mesh, DeviceMesh):
        members, shape = members_of(mesh), mesh.shape
    else:
        is_world = mesh is None or mesh is dist.group.WORLD
        listed = range(world.size()) if is_world else dist.get_process_group_ranks(mesh)
        members, shape = world.compress(listed), (len(listed),)
    if shard_dim is None:
        return Sharding(members, 1, 1, mesh, None)
    return Sharding(members, shape[shard_dim], math.prod(shape[shard_dim + 1 :]), mesh, shard_dim)


def single_rank() -> Sharding:
    """The sharding of a tensor that is whole on this rank, and unknown to the others."""
    return Sharding(world.compress([world.rank()]), 1, 1, None, 0)


def members_of(mesh: DeviceMesh) -> Ranks:
    with internals.outside_user_modes():
        return world.compress(memory.as_array(mesh.mesh.flatten()))


@functools.lru_cache(maxsize=16)
def _mesh_of_group(group: dist.ProcessGroup, device_type: str) -> DeviceMesh:
    with internals.outside_user_modes():
        return DeviceMesh.from_group(group, device_type)


def _shard_dim(placements: Sequence[Any], ndim: int) -> int | None:
    if not isinstance(placements, Sequence) or len(placements) != ndim:
        raise PlacementError(
            f"placements must be a list with one entry for each of the mesh's {ndim} "
            f"dimension(s), such as [Shard(0)], not {placements!r}."
        )
    for placement in placements:
        if isinstance(placement, Partial):
            raise PlacementError(
                "Partial is not supported: its ranks hold terms of a sum and not values, so a "
                "write such as normal_() would have no meaning. Use Shard(0) or Replicate()."
            )
        if type(placement) is not Replicate and not (
            type(placement) is Shard and placement.dim == 0
        ):
            raise PlacementError(
                f"{placement!r} is not supported: a rank holds one contiguous range of a storage. "
                "Use Shard(0) or Replicate(), and `.to_dtensor(placements)` for other layouts."
            )
    sharded = [d for d, placement in enumerate(placements) if type(placement) is Shard]
    if len(sharded) > 1:
        raise PlacementError(
            "Shard(0) is supported on one dimension of the mesh only, since a storage is cut "
            "once. Flatten the mesh, or use Replicate() on the other dimensions."
        )
    return sharded[0] if sharded else None
