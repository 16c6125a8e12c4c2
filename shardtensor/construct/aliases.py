"""The plain tensors that share memory with a parameter which `shard()` is about to cut."""

import itertools
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from shardtensor import internals
from shardtensor.construct.adopt import by_memory
from shardtensor.errors import UnsupportedError
from shardtensor.layout import Window
from shardtensor.tensor.gradients import is_ranks_own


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


def as_view(
    alias: Tensor, ties: list[list[Any]], names: dict[int, str]
) -> tuple[Tensor, Any, Window] | None:
    """The alias, the parameter that it lies within, and where."""
    if not alias.is_leaf:
        raise UnsupportedError(
            f"{names[id(alias)]} is a view of {names[id(ties[0][0])]} in an autograd graph, and "
            "would not follow the sharded parameter. Take that view in forward, or build the "
            "model inside shardtensor.init()."
        )
    if alias.requires_grad or is_ranks_own(alias):  # it must stay plain
        return None
    for parameter, *_ in ties:
        if window := _window_within(Window.of(alias), Window.of(parameter)):
            return alias, parameter, window
    return None


def warn_of_others(parameters: list[Any], views: list[Any], names: dict[int, str]) -> None:
    trained = [parameter for parameter in parameters if parameter.grad is not None]
    names = names | {id(p.grad): f"the gradient of {names[id(p)]}" for p in trained}
    known = [*parameters, *views, *map(internals.base_of, views), *(p.grad for p in trained)]
    if shared := _with_unknown_aliases({id(tensor): tensor for tensor in known}.values()):
        warnings.warn(
            f"Another tensor uses the memory of {names[id(shared[0])]} ({len(shared)} in all), as "
            "a view, a flat buffer or an earlier state dict does. It keeps that memory, and will "
            "not follow the sharded one. Drop it first, and take any view afterwards.",
            stacklevel=4,
        )


def _with_unknown_aliases(tensors: Iterable[Any]) -> list[Tensor]:
    """One of these plain tensors for each memory that has users beside them."""
    groups = by_memory(t for t in tensors if t.layout is torch.strided and not t.is_meta)
    with internals.without_torch_functions():
        return [g[0] for g in groups if internals.tensors_on_memory_of(g[0]) > len(g)]


def _window_within(view: Window, whole: Window) -> Window | None:
    """Where `view` lies in a copy of `whole` alone, if all of it does."""
    if whole.conj or whole.neg or not whole.dense or view.dtype is not whole.dtype:
        return None
    if not whole.offset <= view.offset <= view.end <= whole.end:
        return None
    return Window(
        view.shape, view.stride, view.offset - whole.offset, view.dtype, view.conj, view.neg
    )
