"""Sharding and wrapping the DDP class's module, and the script's copies of it, such as an EMA."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardtensor.comm import groups, world
from shardtensor.comm.agreement import agree
from shardtensor.comm.sharding import Mesh, resolve
from shardtensor.construct import deferral, model_copies, optimizer_state
from shardtensor.construct.shard import IfDifferent, place
from shardtensor.errors import UsageError
from shardtensor.tensor import private, queue
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.deferred_storage import make_plain
from shardtensor.tensor.gradients import RANKS_OWN
from shardtensor.training import ddp_copies
from shardtensor.training.unit import UNIT
from shardtensor.training.wrap import unwrap, wrap, wrap_copy


class Defaults:
    """Defaults for the DDP class's arguments, set by the options of `shardtensor run`."""

    keep_gathered: int | None = None
    precision: str | None = None
    shard_group: int | None = None
    offload = whole_gradients = False


def grouped(module: nn.Module, mesh: Mesh | None, size: int | None) -> Mesh | None:
    """The HSDP mesh on which each `size` ranks share a copy, or `mesh` if there are no groups."""
    if (size := Defaults.shard_group if size is None else size) is None:
        return mesh
    device = _device_of(module)
    groups.start_default_group(device)
    if type(size) is not int or size < 1 or world.size() % size:
        raise UsageError(
            f"The shard group is {size!r}, and must be a number that divides the {world.size()} "
            "ranks, such as the number of GPUs in a host."
        )
    if mesh is not None and mesh.size() != world.size():
        raise UsageError(
            "A shard group divides all ranks, and this DDP has only some. Leave it out, or build "
            "the model inside shardtensor.init() with a mesh of two dimensions."
        )
    return mesh if size == world.size() else _mesh_of_groups(dist.group.WORLD, device.type, size)


def shard_with_copies(
    module: nn.Module,
    mesh: Mesh | None,
    settings: dict[str, Any],
    ignored: list[Tensor],
    *,
    init_sync: bool,
) -> None:
    """Shard and wrap `module` and, under `shardtensor run`, the copies that it has.

    `settings` are the arguments of `wrap()` that the user has given. Without `init_sync`, the ranks
    must have equal values already. See [Note: copies of a DDP model].
    """
    make_plain(ignored)
    for tensor in ignored:
        if not isinstance(tensor, Sharded):
            vars(tensor)[RANKS_OWN] = True
    _stop_being_a_copy(module)
    is_new, copies = UNIT not in vars(module), []
    if is_new and deferral.is_on():
        with queue.together():
            copies = model_copies.find(module, resolve(mesh, None, _device_of(module)).channel())
    if_different = IfDifferent.TAKE_FIRST if init_sync else IfDifferent.REFUSE
    place(module, mesh, syncs_buffers=False, if_different=if_different)
    settings = _defaults_for(module) | settings if is_new else settings
    if is_new or settings or ignored:
        wrap(module, **settings, ignored_params=ignored, broadcast_buffers=False)
    ddp_copies.mark(module, is_copy=False)
    for copy in copies:
        place(copy, mesh, syncs_buffers=False, if_different=IfDifferent.KEEP)
        wrap_copy(copy, settings.get("precision"), settings.get("offload"))
        ddp_copies.mark(copy, is_copy=True)
    optimizer_state.follow_all()
    deferral.after_sharding()


def _stop_being_a_copy(module: nn.Module) -> None:
    """If `module` was sharded as a copy of another DDP model, prepare it for a DDP of its own.

    If its values differ by rank, it is made whole again, so that all ranks get the first rank's.
    """
    if not (parameters := ddp_copies.parameters_of(module)):
        return
    with queue.together():
        channel, own = (
            parameters[0]._store.sharding.channel(),
            bool(private.differences(parameters)),
        )
        differs = agree(channel, "shard a copy of a model", (), own, merge=max)
    if differs:
        ddp_copies.make_whole(module)
    elif deferral.is_on():
        unwrap(module)


def _defaults_for(module: nn.Module) -> dict[str, Any]:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

    defaults: dict[str, Any] = {"keep_gathered": Defaults.keep_gathered or 0}
    if Defaults.offload:
        defaults["offload"] = CPUOffloadPolicy()
    if Defaults.precision is not None:
        # Cast the outputs back, so that the script's loss gets the dtype that it was written for.
        own = next((p.dtype for p in module.parameters() if p.is_floating_point()), None)
        dtype = getattr(torch, Defaults.precision)
        defaults["precision"] = MixedPrecisionPolicy(dtype, torch.float32, output_dtype=own)
    return defaults


def _device_of(module: nn.Module) -> torch.device:
    return next((p.device for p in module.parameters() if not p.is_meta), torch.device("cpu"))


@functools.lru_cache(maxsize=4)
def _mesh_of_groups(_world: object, device_type: str, size: int) -> Mesh:
    return dist.init_device_mesh(device_type, (world.size() // size, size))
