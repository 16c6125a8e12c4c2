"""Which ranks hold a tensor, and which of them hold the same part."""

import atexit
import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from shardtensor import internals
from shardtensor.comm import world
from shardtensor.comm.channel import Channel, channel_of
from shardtensor.errors import PlacementError, RankLostError, UsageError
from shardtensor.layout import Cuts

Mesh = DeviceMesh | dist.ProcessGroup
Grid = tuple[tuple[int, ...], ...]

# Stands for the members of a process group that this rank is not in, which torch does not tell.
UNKNOWN_RANK = -1


class Sharding:
    """A mesh and its placements, reduced to a grid of global ranks.

    Each row of the grid holds one whole copy, and each column holds one shard. `shard_dim` is
    the dimension of the mesh that the rows run along.
    """

    def __init__(self, grid: Grid, mesh: Mesh | None, shard_dim: int | None) -> None:
        self.grid = grid
        self.mesh = mesh
        self.shard_dim = shard_dim
        self.world = dist.group.WORLD
        self.ranks = tuple(sorted(rank for row in grid for rank in row))
        self.shards = len(grid[0])
        self.rank = world.rank()
        self.row = next((row for row in grid if self.rank in row), ())
        # This rank's shard, or None outside the mesh.
        self.index = self.row.index(self.rank) if self.row else None
        self.column = () if self.index is None else tuple(row[self.index] for row in grid)
        self.key = hash(grid)
        # What was asked for, if this is only the `replicated` form that scalars get.
        self.sharded = self

    @property
    def first_rank(self) -> int:
        return self.grid[0][0]

    def matches(self, other: "Sharding") -> bool:
        return self is other or self.grid == other.grid

    def span(self, cuts: Cuts, rank: int) -> tuple[int, int]:
        """The range that a global rank holds of a storage with these cuts."""
        index = next((row.index(rank) for row in self.grid if rank in row), None)
        return (0, 0) if index is None else (cuts[index], cuts[index + 1])

    def require_member(self, name: str) -> int:
        if self.index is None:
            where = "other ranks" if UNKNOWN_RANK in self.ranks else f"ranks {list(self.ranks)}"
            raise PlacementError(
                f"Rank {self.rank} holds no part of {name}, which lives on {where}. Read it on "
                "those ranks, or move it with shardtensor.shard()."
            )
        return self.index

    def channel(self, ranks: tuple[int, ...] | None = None) -> Channel:
        """The channel among all ranks of the mesh, or among some."""
        if self.world is not dist.group.WORLD:
            raise RankLostError(
                "The process group that this tensor was sharded over has been destroyed, so only "
                "this rank's part (`.to_local()`) can be read. Call shardtensor.full_state_dict() "
                "or shardtensor.save() before destroy_process_group()."
            )
        return channel_of(ranks or self.ranks)

    @functools.cached_property
    def replicated(self) -> "Sharding":
        """The same mesh with a whole copy on every rank."""
        if self.shard_dim is None:
            return self
        copies = Sharding(tuple((rank,) for row in self.grid for rank in row), self.mesh, None)
        copies.sharded = self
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
        return f"sharded over {ranks}" + (f" in {len(self.grid)} copies" * (len(self.grid) > 1))


def resolve(mesh: Mesh | None, placements: Sequence[Any] | None, device: torch.device) -> Sharding:
    """Check the user's mesh and placements, and start the default process group if need be."""
    if isinstance(mesh, int) and mesh == dist.GroupMember.NON_GROUP_MEMBER:
        return Sharding(((UNKNOWN_RANK,),), None, 0)
    if mesh is not None and not isinstance(mesh, DeviceMesh | dist.ProcessGroup):
        raise UsageError(f"mesh must be a DeviceMesh or a process group, not {mesh!r}.")
    ndim = mesh.ndim if isinstance(mesh, DeviceMesh) else 1
    shard_dim = ndim - 1 if placements is None else _shard_dim(placements, ndim)
    start_process_group(device)
    with internals.outside_user_modes():
        if isinstance(mesh, DeviceMesh):
            ranks = mesh.mesh
        else:
            ranks = torch.tensor(dist.get_process_group_ranks(mesh or dist.group.WORLD))
        if shard_dim is None:
            rows = ranks.reshape(-1, 1)
        else:
            rows = ranks.movedim(shard_dim, -1).reshape(-1, ranks.size(shard_dim))
        return Sharding(tuple(map(tuple, rows.tolist())), mesh, shard_dim)


def alone() -> Sharding:
    """All of a tensor on this rank, and no business of any other."""
    return Sharding(((world.rank(),),), None, 0)


def local_device(device: torch.device | str | int) -> torch.device:
    """`device`, with an accelerator's missing index taken from the launcher."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f'{device!r} is not a device. Use one such as "cpu" or "cuda".') from error
    if device.type == "meta":
        raise UsageError("A meta tensor has no values to shard. Use init(lazy=True) instead.")
    if device.type == "cpu":
        return torch.device("cpu")
    count = getattr(torch, device.type).device_count() if hasattr(torch, device.type) else 0
    if not count:
        raise UsageError(f'This machine has no {device.type} device. Use device="cpu".')
    if device.index is None:
        device = torch.device(device.type, int(os.getenv("LOCAL_RANK", "0")) % count)
    torch.accelerator.set_device_index(device)
    return device


def start_process_group(device: torch.device) -> None:
    if dist.is_initialized():
        return
    backend = "gloo"
    if device.type != "cpu":
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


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
