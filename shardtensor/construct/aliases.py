"""The plain tensors that share memory with a parameter which `shard()` is about to shard."""

import itertools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from shardtensor import internals
from shardtensor.construct.adopt import by_memory, has_other_users, split_ties
from shardtensor.errors import UnsupportedError
from shardtensor.layout import Window
from shardtensor.tensor.deferred_storage import is_deferred
from shardtensor.tensor.gradients import is_ranks_own


class Alias(NamedTuple):
    """A tensor that lies within a parameter, and where."""

    tensor: Tensor
    parameter: Any
    window: Window


class Sorted(NamedTuple):
    # The parameters to shard. Each list is parameters that are the same tensor.
    to_cut: list[list[Any]]
    # The aliases that become views of a sharded parameter.
    to_follow: list[Alias]
    # Parameters on one storage that stay whole, with its aliases: some cannot become views.
    to_leave_whole: list[tuple[list[Any], list[Tensor]]]


def held_by(model: Module, parameters: list[Any]) -> list[tuple[str, Tensor]]:
    """The buffers and tensor attributes of `model` that overlap these plain parameters."""
    on_memory = {group[0].untyped_storage(): group for group in by_memory(parameters)}
    own, found = set(map(id, parameters)), {}
    for path, module in model.named_modules() if parameters else ():
        for name, held in itertools.chain(module._buffers.items(), vars(module).items()):
            if type(held) is Tensor and held.layout is torch.strided and id(held) not in own:
                near = on_memory.get(held.untyped_storage(), ())
                if any(Window.of(held).overlaps(Window.of(parameter)) for parameter in near):
                    found[id(held)] = f"{path}.{name}".lstrip("."), held
    return list(found.values())


def sort(parameters: list[Any], held: list[Tensor], names: dict[int, str]) -> Sorted:
    """Decide what becomes of plain parameters and of the aliases that their modules hold."""
    is_held, result = set(map(id, held)).__contains__, Sorted([], [], [])
    for group in by_memory(parameters + held):
        own = [tensor for tensor in group if not is_held(id(tensor))]
        if (ties := split_ties(own)) is None:
            raise UnsupportedError(
                f"{' and '.join(names[id(p)] for p in own)} overlap in memory without being "
                "the same tensor, and would stop sharing it. Make them views of one sharded "
                "parameter."
            )
        others = group[len(own) :]
        found = [_within(alias, ties, names) for alias in others]
        if all(found):
            result.to_cut.extend(ties)
            result.to_follow.extend(filter(None, found))
        else:
            result.to_leave_whole.append((own, others))
    return result


def _within(alias: Tensor, ties: list[list[Any]], names: dict[int, str]) -> Alias | None:
    if not alias.is_leaf:
        raise UnsupportedError(
            f"{names[id(alias)]} is a view of {names[id(ties[0][0])]} in an autograd graph, and "
            "would not follow the sharded parameter. Take that view in forward, or build the "
            "model inside shardtensor.init()."
        )
    if alias.requires_grad or is_ranks_own(alias):  # it must stay plain
        return None
    for parameter, *_ in ties:
        if window := Window.of(alias).within(Window.of(parameter)):
            return Alias(alias, parameter, window)
    return None


def warn_of_others(found: Sorted, names: dict[int, str]) -> set[str]:
    """Warn of aliases that no module holds. Returns the names of the tensors on their memory."""
    parameters = [p for tied in found.to_cut for p in tied if not is_deferred(p)]
    views = [alias.tensor for alias in found.to_follow]
    trained = [parameter for parameter in parameters if parameter.grad is not None]
    names = names | {id(p.grad): f"the gradient of {names[id(p)]}" for p in trained}
    known = [*parameters, *views, *map(internals.base_of, views), *(p.grad for p in trained)]
    dense = {id(t): t for t in known if t.layout is torch.strided and not t.is_meta}
    if shared := list(filter(has_other_users, by_memory(dense.values()))):
        warnings.warn(
            f"Another tensor uses the memory of {names[id(shared[0][0])]} ({len(shared)} in all), "
            "as a view, a flat buffer or an earlier state dict does. It keeps all that memory "
            "on each rank. Drop it first, and take any view afterwards.",
            stacklevel=4,
        )
    return {names[id(t)] for group in shared for t in group if id(t) in names}
