"""Turning a placeholder into the plain tensor that it stands for. See [Note: placeholders]."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.tensor import building, former_alias
from shardtensor.tensor.base import (
    OWN_ATTRIBUTES,
    Sharded,
    placeholders,
    plain_class,
)
from shardtensor.tensor.storage import Role, Storage

F = TypeVar("F", bound=Callable[..., Any])


def needs_memory(method: F) -> F:
    """For a method that cannot be deferred. A placeholder turns plain, and runs torch's own."""

    @functools.wraps(method)
    def call(tensor: Sharded, *args: Any, **kwargs: Any) -> Any:
        if building.now.ranks and is_placeholder(tensor):
            turn_plain(tensor._store)
        run = method if isinstance(tensor, Sharded) else getattr(type(tensor), method.__name__)
        return run(tensor, *args, **kwargs)

    return cast(F, call)


def is_placeholder(tensor: object) -> bool:
    return isinstance(tensor, Sharded) and tensor._store.role is Role.PLACEHOLDER


def tensors_on(store: Storage) -> Mapping[int, Sharded]:
    return placeholders.get(store, {})


def turn_plain(store: Storage) -> None:
    """Fill a placeholder, and make each tensor on it plain. All go on sharing its memory."""
    with internals.outside_user_modes():
        memory = store.local.data  # with no write counted yet
        for tensor in list(tensors_on(store).values()):
            if tensor.requires_grad and not (tensor.is_leaf and _is_unused(tensor)):
                continue  # a graph refers to it as it is
            with torch.inference_mode(tensor.is_inference()):
                former: Any = layout.lay(tensor._window, memory).detach()
            former.requires_grad, cls = tensor.requires_grad, plain_class(tensor)
            with internals.keeping_hooks(tensor):
                internals.swap_implementations(tensor, former)
                tensor.__class__, former.__class__ = cls, Sharded._public_class  # type: ignore[assignment]
            # Views keep the former implementation alive as their base.
            vars(former).update(
                {n: vars(tensor).pop(n) for n in OWN_ATTRIBUTES if n in vars(tensor)}
            )
    placeholders.pop(store, None)
    former_alias.note_turned_plain(store, memory.untyped_storage())


def turn_all_plain() -> None:
    for store in filter(tensors_on, list(placeholders)):
        turn_plain(store)


def _is_unused(leaf: Tensor) -> bool:
    return leaf.grad is None and not internals.references_in_torch(leaf)
