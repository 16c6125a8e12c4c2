"""What the `Trainer` has to know of a model that holds DTensors."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from shardtensor import internals
from shardtensor.checkpoint import together
from shardtensor.comm import world
from shardtensor.comm.sharding import members_of
from shardtensor.construct.placements import is_distributed, mesh_of, part_of, reshard_fsdp
from shardtensor.errors import UnsupportedError
from shardtensor.tensor import digest


def has_dtensors(model: nn.Module) -> bool:
    return bool(reshard_fsdp([model])) or any(isinstance(p, DTensor) for p in model.parameters())


def ranks_per_batch(model: nn.Module) -> int:
    """The number of consecutive ranks that work on the same batch: the tensor-parallel size.

    Raises if the `Trainer` cannot train a model with this layout.
    """
    meshes = [mesh for module in reshard_fsdp([model]) for mesh in internals.meshes_of_fsdp(module)]
    averaged = max(map(members_of, meshes), key=len, default=mesh_of(None))
    size, named = world.size() // len(averaged), dict(model.named_parameters())
    if not together.meet("start a Trainer", digest.of_text(" ".join(named))).is_unanimous:
        raise UnsupportedError(
            "The ranks hold different pipeline stages, and a Trainer has no pipeline schedule. Run "
            "one from torch.distributed.pipelining, and save with shardtensor.save()."
        )
    spans_all_ranks = size == 1 or any(len(mesh_of(p)) == world.size() for p in named.values())
    expected = range(world.rank() % size, world.size(), size)
    if not spans_all_ranks or list(world.in_order(averaged)) != list(expected):
        raise UnsupportedError(
            "A Trainer needs one mesh of all ranks, with tensor parallelism on its last dimension "
            "and fully_shard over the others. Nothing else would average the gradients."
        )
    for name, parameter in named.items() if len(averaged) > 1 else ():
        if parameter.requires_grad and not is_distributed(parameter):
            raise UnsupportedError(
                f"{name} is a plain parameter, so nothing would average its gradient. Add it to "
                "the model before fully_shard() or to_fsdp2()."
            )
    return size


@contextlib.contextmanager
def sharing_batches(accelerator: Any, size: int) -> Iterator[None]:
    """Data loaders that are prepared inside give each batch to `size` neighbouring ranks."""
    state, before = accelerator.state, accelerator.state.device_mesh
    if size > 1:
        state.device_mesh = _batch_mesh(accelerator.device.type, world.size(), size)
    try:
        yield
    finally:
        state.device_mesh = before


@functools.cache
def _batch_mesh(device_type: str, ranks: int, size: int) -> DeviceMesh:
    return init_device_mesh(device_type, (ranks // size, size), mesh_dim_names=("dp_shard", "tp"))


def gather_each_once(accelerator: Any, size: int, values: Any) -> Any:
    """Like accelerate's `gather_for_metrics`, but counts a batch once if `size` ranks share it."""
    from accelerate.utils import recursively_apply

    state = accelerator.gradient_state
    count = state.remainder if state.end_of_dataloader and state.remainder > 0 else None

    def once(gathered: Tensor) -> Tensor:
        return gathered.unflatten(0, (world.size(), -1))[::size].flatten(0, 1)[:count]

    return recursively_apply(once, accelerator.gather(values))


@contextlib.contextmanager
def taking_whole_tensors(model: nn.Module) -> Iterator[None]:
    """Inside, `load_state_dict` gives each DTensor its part of a plain tensor."""

    def cut(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        for name, own in module.named_parameters(recurse=False):
            whole = state.get(prefix + name)
            if isinstance(own, DTensor) and type(whole) is Tensor and whole.shape == own.shape:
                state[prefix + name] = part_of(whole, like=own)

    reshard_fsdp([model])
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_load_state_dict_pre_hook(cut))
        yield
