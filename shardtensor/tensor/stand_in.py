"""Plain tensors that no longer share a sharded tensor's memory, but still stand for its values.

[Note: stand-ins]
In one process, a view of a weight that outlives forward sees later writes to that weight, and so
does the `x` of `p.data = x`. A plain tensor cannot see writes to a sharded one. So we change the
plain object's class. The new class passes the sharded tensor to each torch function in the plain
one's place, or raises where that would be wrong.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.tensor.base import Sharded, refuse_memory
from shardtensor.tensor.operands import replace

Function = Callable[..., Any]
# Gets the torch function that is being called. Returns the sharded tensor to use, or raises.
Shards = Callable[[Function | None], Any]

_SHARDS = "_shardtensor_shards"
_getters = (
    getattr(Tensor, name).__get__ for name in ("requires_grad", "is_leaf", "grad", "grad_fn")
)
# Functions that run on the stand-in itself, and are not forwarded to the sharded tensor.
_OWN = {*_getters, Tensor.untyped_storage, Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class StandIn:
    """A mixin that forwards torch functions to `shards()`. List it before the tensor class."""

    __slots__ = ()

    def shards(self, func: Function | None = None) -> Any:
        raise NotImplementedError

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = replace(StandIn, lambda tensor: tensor.shards(func), args, kwargs or {})
        name = getattr(func, "__name__", "")
        if func is getattr(Tensor, name, None) and name in vars(Sharded._public_class):
            func = getattr(type(args[0]), name)
        return func(*args, **kwargs)

    def __repr__(self, *, tensor_contents: object = None) -> str:
        return repr(self.shards())

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.shards(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.shards().__reduce_ex__(protocol)


class _FormerAlias(StandIn):
    __slots__ = ()

    def shards(self, func: Function | None = None) -> Any:
        return vars(self)[_SHARDS](func)

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func == _SET_DATA and isinstance(args[0], _FormerAlias):
            make_plain(args[0])  # type: ignore[arg-type]
            return func(*args)
        if func in _OWN:
            with internals.without_subclass_functions():
                return func(*args, **(kwargs or {}))
        if func is Tensor.data_ptr:
            refuse_memory(args[0].shards(func), "data_ptr()")
        return super().__torch_function__(func, types, args, kwargs)


def make_stand_in(plain: Tensor, shards: Shards) -> None:
    if not isinstance(plain, _FormerAlias):
        plain.__class__ = _class_for(type(plain))
    vars(plain)[_SHARDS] = shards


def make_plain(tensor: Tensor) -> None:
    if vars(tensor).pop(_SHARDS, None) is not None:
        tensor.__class__ = type(tensor).__bases__[-1]


def is_recorded(func: Function | None) -> bool:
    """Whether autograd would record this function of a tensor that requires gradients."""
    is_alias = func is None or func is Tensor.detach or getattr(func, "__name__", "") == "__get__"
    return torch.is_grad_enabled() and not is_alias


@functools.cache
def _class_for(plain: type) -> type[Tensor]:
    return type(plain.__name__, (_FormerAlias, plain), {})
