"""Large tensors from factories, which get no memory until it is known what they are for.

[Note: placeholders]
`nn.Parameter(torch.randn(n, d) * 0.02)` would be drawn whole before any hook sees it. So inside
`init()` a large factory returns a placeholder: a `ShardedTensor` on this rank only, with no memory
and a log of the writes to it. However it is read, even from TorchScript or another thread, the
dispatcher fills it first. If it becomes a parameter, the shards take over its log. Once it is
filled, or when `init()` ends, the same Python object becomes a plain tensor.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardtensor import internals
from shardtensor.comm import callsite
from shardtensor.comm.sharding import single_rank
from shardtensor.internals import Args, Kwargs
from shardtensor.layout import Window
from shardtensor.tensor import building, scope
from shardtensor.tensor.base import (
    placeholders,
    sharded,
)
from shardtensor.tensor.deferred_storage import SMALLEST_BYTES
from shardtensor.tensor.functions import facts_of
from shardtensor.tensor.operands import tensors_in
from shardtensor.tensor.plain import is_placeholder, turn_plain
from shardtensor.tensor.rng_sync import use_device
from shardtensor.tensor.storage import Role, Storage

Function = Callable[..., Any]

_FILLS: dict[str, Function] = {
    "empty": lambda tensor: tensor,
    "zeros": Tensor.zero_,
    "ones": functools.partial(Tensor.fill_, value=1),
    "rand": Tensor.uniform_,
    "randn": Tensor.normal_,
}
_FACTORIES = {getattr(torch, name + like): name for name in _FILLS for like in ("", "_like")}
_COPYING = {Tensor.clone, internals.SET_HOOKS}


class PlaceholderMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (session := building.now.session) is not None:  # None on autograd's threads
            session.before_call(args, kwargs)
        if _has_accelerator() and (
            facts_of(func).may_draw or func is torch.nn.init.kaiming_uniform_
        ):
            _before_draw(args, kwargs)
        is_factory = func in _FACTORIES or func is torch.full or func is torch.normal
        result = _make(func, args, kwargs) if is_factory else None
        if result is None:
            result = func(*args, **kwargs)
            if _FACTORIES.get(func) == "empty" and type(result) is Tensor and not result.is_meta:
                # The ranks compare initial values, and garbage would differ.
                result.detach().zero_()
        if placeholders:
            _turn_filled_plain(tensors_in((result, *args), kwargs))
        if func in _COPYING and session is not None and building.now.is_enabled:
            if func is Tensor.clone and callsite.innermost_of([internals.PARAMETER_COPY]):
                return session.on_copy(result)
            if func is not Tensor.clone and callsite.innermost_of(internals.PARAMETER_REBUILDS):
                session.on_unpickled(args[0])
        return result


def _turn_filled_plain(tensors: list[Any]) -> None:
    for tensor in tensors:
        # Not while our own code is the caller, which does not expect a tensor to change its class.
        if is_placeholder(tensor) and tensor._store.is_materialized and not callsite.is_ours(2):
            turn_plain(tensor._store)


@functools.cache
def _has_accelerator() -> bool:
    return torch.accelerator.current_accelerator() is not None


def _before_draw(args: Args, kwargs: Kwargs) -> None:
    """Before a random draw, put its device's generator in the first rank's state.

    The device may differ from that of `init()`: it can come from a factory's argument, from
    `with torch.device(...)`, or from a tensor that has been moved.
    """
    tensors = tensors_in(args, kwargs)
    if kwargs.get("generator") is None:
        is_like = tensors and kwargs.get("device") is None
        use_device((tensors[0] if is_like else torch.empty(0, device=kwargs.get("device"))).device)


def _make(func: Function, args: Args, kwargs: Kwargs) -> Tensor | None:
    """A placeholder for the result of a factory, or None to let the factory run."""
    options = {name: value for name, value in kwargs.items() if name != "generator"}
    draw = {"generator": kwargs["generator"]} if kwargs.get("generator") is not None else {}
    tensors, is_like = tensors_in(args, kwargs), facts_of(func).is_like
    if not set(options) <= {"size", "dtype", "device", "requires_grad", "memory_format"}:
        return None
    if len(tensors) != is_like or (is_like and not _is_dense_and_plain(tensors[0])):
        return None
    if func is torch.full and len(args) == 2:
        options["dtype"] = torch.full((), args[1], dtype=options.get("dtype")).dtype
        fill, args = functools.partial(Tensor.fill_, value=args[1]), args[:1]
    elif func is torch.normal and len(args) >= 2:
        fill, args = functools.partial(Tensor.normal_, mean=args[0], std=args[1]), args[2:]
    elif func in _FACTORIES:
        fill = _FILLS[_FACTORIES[func]]  # type: ignore[assignment]
    else:
        return None
    model = (torch.empty_like if is_like else torch.empty)(*args, **{**options, "device": "meta"})
    if type(model) is not Tensor or model.nbytes < SMALLEST_BYTES or scope.is_computing():
        return None
    named = options.get("device") or (tensors[0].device if is_like else None)
    device = torch.empty(0, device=named).device
    if device.type == "meta" or internals.in_transform() or torch.jit.is_tracing():
        return None
    if "to_dlpack" in callsite.user_site().code.co_names:
        return None  # `to_dlpack` takes memory without dispatching, and would raise
    with internals.without_torch_functions():
        store = Storage.for_window(Window.of(model), single_rank(), device, 0)
        store.role, store.lazy = Role.PLACEHOLDER, True
        tensor = fill(sharded(store, Window.of(model)), **draw)
    return tensor.requires_grad_(model.requires_grad)


def _is_dense_and_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return internals.is_plain(tensor) and is_dense and not internals.is_transformed(tensor)
