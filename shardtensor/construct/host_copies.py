"""Whole, plain tensors in one rank's host memory, and `gathered(only_rank=)`."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardtensor import internals, layout
from shardtensor.comm import leaving, world
from shardtensor.comm.agreement import agree
from shardtensor.comm.channel import channel_of
from shardtensor.comm.tree import Tally
from shardtensor.construct.placements import is_distributed, mesh_of, reshard_fsdp
from shardtensor.errors import (
    MismatchError,
    PlacementError,
    ShardError,
    UnsupportedError,
    UsageError,
)
from shardtensor.tensor import digest, transfer
from shardtensor.tensor.base import plain_class, user_attributes
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.tensor.storage import Storage

_OP = "gathered()"


def whole_copy(store: Storage, op: str, rank: int | None) -> Tensor:
    """All of a storage in new memory, on every rank or on one. Elsewhere the result is empty."""
    sharding = store.sharding
    _require_in(sharding.ranks, rank, store.name)
    is_wanted = rank in (None, sharding.rank)
    if sharding.index is None and not is_wanted:
        return store.allocate(0)
    everything = layout.Window.flat(0, store.numel, store.dtype)
    buffer, _ = transfer.fetch(store, [everything], op, explicit=True, rank=rank)
    is_shared = store.is_resident or store.private is not None
    return buffer.clone() if is_shared and is_wanted else buffer


class HostCopies:
    """Copies tensors of any layout to one rank's host. Copies of views of one storage share it."""

    def __init__(self, rank: int, op: str) -> None:
        self._rank, self._op = rank, op
        self._copies: dict[Storage, Tensor] = {}

    def of(self, tensor: Tensor) -> Any:
        """The whole tensor on the chosen rank, and None elsewhere. All its ranks call this."""
        is_wanted = world.rank() == self._rank
        if isinstance(tensor, ShardedTensor):
            if (store := tensor._store) not in self._copies:
                self._copies[store] = whole_copy(store, self._op, self._rank).cpu()
            return (
                layout.view_in(tensor._window, self._copies[store]).detach() if is_wanted else None
            )
        if isinstance(tensor, DTensor) and world.rank() in mesh_of(tensor):
            # An offloaded DTensor must be on its mesh's device to be gathered.
            on_device: Any = tensor.detach().to(tensor.device_mesh.device_type)
            whole = on_device.full_tensor()
            return whole.to("cpu", copy=True) if is_wanted else None
        return tensor.detach().cpu() if is_wanted else None


@contextlib.contextmanager
def on_one_rank(modules: Any, rank: int) -> Iterator[None]:
    """Replace the modules' tensors by whole host copies on one rank, until the block ends."""
    models = _checked(modules)
    reshard_fsdp(models)
    owners = {owner: path for model in models for path, owner in model.named_modules()}
    slots = [
        (table, key, f"{path}.{key}".lstrip("."), tensor)
        for owner, path in owners.items()
        for table in (owner._parameters, owner._buffers)
        for key, tensor in table.items()
        if tensor is not None and not nn.parameter.is_lazy(tensor)
    ]
    meshes = {mesh_of(tensor): name for _, _, name, tensor in slots if is_distributed(tensor)}
    for mesh, name in meshes.items():
        _require_in(mesh, rank, name)
    ranks = functools.reduce(world.union, meshes, mesh_of(None))
    if not _meet(ranks, "enter gathered()", rank).is_unanimous:
        raise MismatchError("The ranks entered gathered() differently. Pass the same only_rank.")
    host, copies = HostCopies(rank, _OP), {}
    for *_, tensor in slots:
        if id(tensor) not in copies:
            copies[id(tensor)] = _like(tensor, host.of(tensor))
    del host
    # A plain tensor that is already on the host is not replaced, so writes to it persist.
    swapped = [
        s for s in slots if world.rank() == rank and (is_distributed(s[3]) or not s[3].is_cpu)
    ]
    fingerprints = {key: _fingerprint(copies[key]) for key in {id(slot[3]) for slot in swapped}}
    for table, key, _, tensor in swapped:
        table[key] = copies[id(tensor)]
    _after_swap(models)

    def put_back() -> str | None:
        """Restore the original tensors. Returns the name of one whose copy was changed, if any."""
        changed = None
        for table, key, name, tensor in swapped:
            if table.get(key) is None or _fingerprint(table[key]) != fingerprints[id(tensor)]:
                changed = changed or name
            table[key] = tensor
        copies.clear()
        _after_swap(models)
        return changed

    try:
        yield
    except BaseException as error:
        put_back()
        if isinstance(error, Exception):
            # Do not hide the body's error behind one from telling the other ranks.
            with contextlib.suppress(ShardError), leaving.carrying_an_error():
                _meet(ranks, "leave gathered()", (None, f"{type(error).__name__}: {error}"))
        raise
    reports = _meet(ranks, "leave gathered()", (put_back(), None))
    for changed, failure in reports:
        if failure:
            where = ranks[next(reports.speakers((changed, failure)))]
            raise ShardError(f"Rank {where} has failed inside gathered(), with {failure}")
        if changed:
            raise UnsupportedError(
                f"{changed} was changed inside gathered(only_rank={rank}), where it is a copy for "
                "reading, so the change is undone. To write on one rank, use modifier_rank."
            )


def _checked(modules: Any) -> list[nn.Module]:
    is_list = isinstance(modules, Iterable) and not isinstance(modules, nn.Module | Tensor)
    models = [m for m in (modules if is_list else [modules]) if m is not None]
    if not all(isinstance(model, nn.Module) for model in models):
        raise UsageError(
            "With only_rank, gathered() replaces the parameters in their modules, so it takes a "
            "module or a list of modules."
        )
    return models


def _require_in(ranks: world.Ranks, rank: int | None, name: str) -> None:
    if rank is not None and rank not in ranks:
        raise PlacementError(
            f"Rank {rank} holds no part of {name}, which lives on {world.describe(ranks)}. Ask for "
            "it on one of those, or use shardtensor.save()."
        )


def _meet(ranks: world.Ranks, action: str, payload: Any) -> Any:
    if len(ranks) == 1:
        return Tally({payload: ((0, 1),)})
    with channel_of(ranks).expecting_long_waits():
        return agree(channel_of(ranks), action, (), payload, can_wait=True)


def _like(tensor: Tensor, copy: Tensor | None) -> Any:
    if copy is None or not isinstance(tensor, nn.Parameter):
        return copy
    kind = plain_class(tensor) if isinstance(tensor, ShardedTensor) else type(tensor)
    parameter = internals.make_subclass(nn.Parameter if kind is DTensor else kind, copy)
    if not isinstance(tensor, DTensor):
        vars(parameter).update(user_attributes(tensor))
    return parameter.requires_grad_(tensor.requires_grad)


def _fingerprint(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, digest.of_values(tensor)


def _after_swap(models: list[nn.Module]) -> None:
    for model in models:
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                internals.refresh_weight_list(module)
