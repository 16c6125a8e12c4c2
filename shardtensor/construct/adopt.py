"""Turning plain parameters into sharded ones, with whatever memory they share."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from shardtensor import internals, layout
from shardtensor.comm.sharding import Sharding
from shardtensor.layout import Window
from shardtensor.tensor import former_alias
from shardtensor.tensor.assign import turn_sharded
from shardtensor.tensor.base import Sharded, Unsharded, sharded_of
from shardtensor.tensor.gradients import is_ranks_own
from shardtensor.tensor.plain import is_placeholder, tensors_on, turn_plain
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.tensor.storage import Storage

T = TypeVar("T", bound=Tensor)

# The storages that were left whole because a plain tensor shares their memory.
left_whole: "weakref.WeakSet[Storage]" = weakref.WeakSet()


def require_plain(tensors: Iterable[Any], *, despite_graphs: bool = False) -> None:
    for tensor in filter(is_placeholder, tensors):
        turn_plain(tensor._store, despite_graphs=despite_graphs)


def can_adopt(parameter: Tensor | None) -> bool:
    """Whether this can be sharded in place: a dense, plain tensor with memory, or a placeholder.

    See [Note: placeholders] in placeholders.py.
    """
    if is_placeholder(parameter):
        return True
    if (
        parameter is None
        or isinstance(parameter, Unsharded)
        or torch.nn.parameter.is_lazy(parameter)
    ):
        return False
    with internals.without_torch_functions():
        is_dense = parameter.layout == torch.strided and not parameter.is_quantized
        return internals.is_plain(parameter) and is_dense and not parameter.is_meta


def shared_buffers(
    model: Module, sharding: Sharding, *, or_meta: bool = False
) -> list[tuple[str, Tensor]]:
    """The plain buffers that the ranks of `sharding` should have the same values of.

    This leaves out ignored buffers, and modules whose parameters are ignored or on another mesh.
    """

    def is_elsewhere(parameter: Tensor) -> bool:
        if isinstance(parameter := sharded_of(parameter), ShardedTensor):
            return parameter._store.sharding.ranks != sharding.ranks
        return is_ranks_own(parameter)

    found: dict[int, tuple[str, Tensor]] = {}
    has_any = any(module._buffers for module in internals.submodules(model))
    for path, module in model.named_modules() if has_any else ():
        if module._buffers and not (
            (own := list(module.parameters(recurse=False))) and all(map(is_elsewhere, own))
        ):
            for name, buffer in module.named_buffers(path, recurse=False):
                if (can_adopt(buffer) or (or_meta and buffer.is_meta)) and not is_ranks_own(buffer):
                    found.setdefault(id(buffer), (name, buffer))
    return list(found.values())


def by_memory(tensors: Iterable[T]) -> list[list[T]]:
    """Group tensors by their storage."""
    groups = defaultdict(list)
    with internals.without_torch_functions():
        for t in tensors:
            groups[t._store if isinstance(t, Sharded) else t.untyped_storage()].append(t)
    return list(groups.values())


def has_other_users(group: list[T]) -> bool:
    """Whether any tensor but these uses their memory."""
    with internals.without_torch_functions():
        if isinstance(first := group[0], ShardedTensor):
            return len(tensors_on(first._store)) > len(group)
        return internals.tensors_on_memory_of(first) > len(group)


def has_plain_alias(group: list[Parameter]) -> bool:
    """Whether anything else uses the memory of these parameters, or a graph holds one of them."""
    with internals.without_torch_functions():
        return any(map(internals.references_in_torch, group)) or has_other_users(group)


def split_ties(group: list[T]) -> list[list[T]] | None:
    """Split parameters on one storage into sets of identical views. None if two sets overlap."""
    ties = defaultdict(list)
    with internals.without_torch_functions():
        for parameter in group:
            ties[Window.of(parameter)].append(parameter)
    windows = sorted(ties, key=lambda window: window.offset * window.dtype.itemsize)
    return (
        None if any(a.overlaps(b) for a, b in itertools.pairwise(windows)) else list(ties.values())
    )


def leave_whole(group: list[Parameter], sharding: Sharding, identity: int) -> None:
    """Make parameters replicated ShardedTensors on their own memory, so that aliases stay valid."""
    with internals.outside_user_modes():
        require_plain(group)
        memory = group[0].untyped_storage()
        flat = group[0].data.new_empty(0).set_(memory)
        everything, copies = Window.of(flat), sharding.replicated
        store = Storage(copies, layout.row_cuts(everything, 1), flat.dtype, flat.device, identity)
        store.fill_from(flat, everything, share=True)
        store.expose()
        left_whole.add(store)
        for parameter in group:
            former_alias.note_cut(store, parameter)
            turn_sharded(parameter, store, Window.of(parameter))
