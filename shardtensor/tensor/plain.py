"""Turning a placeholder, a tensor from `init()` that has no memory yet, into a plain tensor.

See [Note: placeholders] in `construct/placeholders.py`.
"""

import collections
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
    unbind,
)
from shardtensor.tensor.storage import Role, Storage

F = TypeVar("F", bound=Callable[..., Any])


def needs_memory(method: F) -> F:
    """Decorate a method so that in `init()` a placeholder turns plain and runs torch's version."""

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


def turn_plain(store: Storage, *, despite_graphs: bool = False) -> None:
    """Fill a placeholder's storage, and turn each tensor on it into a plain view of that memory."""
    with internals.outside_user_modes():
        # `.data` gives the tensors a fresh version counter, which has not counted the fill.
        memory, tensors = store.local.data, list(tensors_on(store).values())
        views = collections.Counter(id(t._base) for t in tensors if t.is_leaf)
        for tensor in [t for t in tensors if despite_graphs or not _is_in_graph(t, views[id(t)])]:
            unbind(tensor)
            swap_with_plain(tensor, layout.view_in(tensor._window, memory))
    if not tensors_on(store):
        placeholders.pop(store, None)
    former_alias.note_turned_plain(store, memory.untyped_storage())


def swap_with_plain(tensor: Sharded, values: Tensor) -> None:
    """Turn the object `tensor` plain in place. Call this under `outside_user_modes`."""
    with torch.inference_mode(tensor.is_inference()):
        former: Any = values.detach()
    former.requires_grad, cls = tensor.requires_grad, plain_class(tensor)
    former.grad = tensor.grad if tensor.is_leaf and type(tensor.grad) is Tensor else None
    with internals.keeping_hooks(tensor):
        internals.swap_implementations(tensor, former)
        tensor.__class__, former.__class__ = cls, Sharded._public_class  # type: ignore[assignment]
    # Views keep the former `TensorImpl` alive as their base, so it needs our attributes.
    vars(former).update({n: vars(tensor).pop(n) for n in OWN_ATTRIBUTES if n in vars(tensor)})


def turn_all_plain() -> None:
    """Turn all placeholders plain, except deferred parameters, which outlast an `init()`."""
    for store in list(placeholders):
        if store.family is None and tensors_on(store):
            turn_plain(store)


def _is_in_graph(tensor: Sharded, views: int) -> bool:
    """Whether an autograd graph refers to `tensor`. References from its `views` do not count."""
    if not (tensor.requires_grad and tensor.is_leaf):
        return tensor.requires_grad
    return isinstance(tensor.grad, Sharded) or internals.references_in_torch(tensor) > views
