"""Large tensors from factories, which are not filled until it is known what they are for.

[Note: placeholders]
`nn.Parameter(torch.randn(n, d) * 0.02)` would be drawn whole before any hook sees it. So inside
`init()` a factory returns a plain tensor whose memory is untouched, and so costs nothing, and notes
the writes that it is owed on a storage with no memory. If the tensor becomes a parameter, those
writes become the pending writes of its shards. Any other use, or the end of `init()`, makes them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardtensor import internals
from shardtensor.comm import callsite
from shardtensor.comm.sharding import alone
from shardtensor.dispatch import Args, Kwargs
from shardtensor.layout import Window, lay
from shardtensor.ops.assign import cut, placeholders, settle
from shardtensor.ops.calls import may_draw
from shardtensor.ops.operands import overloads_named, replace, tensors_in
from shardtensor.ops.pointwise import is_pointwise
from shardtensor.ops.streams import use_device
from shardtensor.storage import Storage
from shardtensor.tensor import ShardedTensor, sharded

Function = Callable[..., Any]

# Below this, filling a tensor is quicker than putting it off.
_LARGE_BYTES = 256 << 10

_FILLS: dict[Function, Function | None] = {
    torch.empty: None,
    torch.zeros: Tensor.zero_,
    torch.ones: functools.partial(Tensor.fill_, value=1),
    torch.rand: Tensor.uniform_,
    torch.randn: Tensor.normal_,
}
# fmt: off
_METADATA = {
    "__get__", "__hash__", "__len__", "__set__", "detach", "dim", "element_size", "is_complex",
    "is_contiguous", "is_floating_point", "ndimension", "nelement", "numel", "requires_grad_",
    "size", "storage_offset", "stride",
}
# Python functions that can wait, and have no ATen operator of the same name to say so.
_CAN_WAIT = {
    "__getitem__", "__imul__", "__itruediv__", "__rsub__", "__setitem__", "bfloat16", "clone",
    "constant_", "double", "float", "half", "kaiming_uniform_", "normal_", "uniform_",
}
# fmt: on


class PlaceholderMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _has_accelerator() and (may_draw(func) or func is torch.nn.init.kaiming_uniform_):
            _before_draw(args, kwargs)
        if func is torch.empty_like:
            return _track(func(*args, **kwargs), None, {})
        if func in _FILLS or func is torch.full or func is torch.normal:
            made = _make(func, args, kwargs)
            if made is not None:
                return made
        if not placeholders or getattr(func, "__name__", "") in _METADATA:
            return func(*args, **kwargs)
        tensors = tensors_in(args, kwargs)
        with internals.without_torch_functions():
            owed = [t for t in tensors if _has_memory(t) and t.untyped_storage() in placeholders]
        if owed:
            result = _put_off(func, args, kwargs, tensors, owed[0])
            if result is not NotImplemented:
                return result
            with internals.without_torch_functions():
                for memory in (t.untyped_storage() for t in owed):
                    if memory in placeholders:
                        settle(memory)
        return func(*args, **kwargs)


@functools.cache
def _has_accelerator() -> bool:
    return torch.accelerator.current_accelerator() is not None


def _before_draw(args: Args, kwargs: Kwargs) -> None:
    """A device may be named by a factory's argument, by `torch.device(...)`, or by a move."""
    tensors = tensors_in(args, kwargs)
    if kwargs.get("generator") is None:
        is_like = tensors and kwargs.get("device") is None
        like = tensors[0] if is_like else torch.empty(0, device=kwargs.get("device"))
        use_device(like.device)


def settle_all() -> None:
    for memory in list(placeholders):
        settle(memory)


def _has_memory(tensor: Tensor) -> bool:
    is_dense = internals.is_plain(tensor) and tensor.layout == torch.strided
    return is_dense and not internals.is_transformed(tensor)


def _is_worth_waiting(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() >= _LARGE_BYTES


def _make(func: Function, args: Args, kwargs: Kwargs) -> Tensor | None:
    """A placeholder for the result of a factory, or None to let the factory run."""
    options = {name: value for name, value in kwargs.items() if name != "generator"}
    draw = {"generator": kwargs["generator"]} if "generator" in kwargs else {}
    if not set(options) <= {"size", "dtype", "device", "requires_grad"} or tensors_in(args):
        return None
    fill = _FILLS.get(func)
    if func is torch.full:
        if len(args) != 2:
            return None
        shape, value = args
        options["dtype"] = torch.full((), value, dtype=options.get("dtype")).dtype
        args, fill = (shape,), functools.partial(Tensor.fill_, value=value)
    elif func is torch.normal:
        if len(args) < 2:
            return None
        mean, std, *size = args
        args, fill = tuple(size), functools.partial(Tensor.normal_, mean=mean, std=std)
    tensor = torch.empty(*args, **options)
    return _track(tensor, fill, draw) if fill is None or _can_be_owed(tensor) else None


def _can_be_owed(tensor: Tensor, *, however_small: bool = False) -> bool:
    with internals.without_torch_functions():
        is_real = type(tensor) is Tensor and _has_memory(tensor) and not tensor.is_meta
        is_wanted = is_real and tensor.numel() > 0 and (however_small or _is_worth_waiting(tensor))
        return is_wanted and not callsite.is_computing()


def _track(tensor: Tensor, fill: Function | None, draw: Kwargs) -> Tensor:
    """Note what a new, unwritten tensor is owed. If that is nothing, its garbage is never read."""
    if _can_be_owed(tensor, however_small=True):
        with internals.without_torch_functions():
            window = Window.of(tensor)
            store = Storage.for_window(window, alone(), tensor.device, 0)
            store.lazy = True
            if fill is not None:
                fill(sharded(store, window), **draw)
            placeholders[tensor.untyped_storage()] = store
    return tensor


@functools.lru_cache(maxsize=1024)
def _can_wait(func: Function) -> bool:
    name = getattr(func, "__name__", "")
    return name in _CAN_WAIT or any(op.is_view or is_pointwise(op) for op in overloads_named(name))


def _put_off(
    func: Function, args: Args, kwargs: Kwargs, tensors: list[Tensor], plain: Tensor
) -> Any:
    """Run a call on a sharded double of the placeholder, or return NotImplemented."""
    with internals.without_torch_functions():
        if not _is_worth_waiting(plain) or (plain.requires_grad and torch.is_grad_enabled()):
            return NotImplemented
        store, window = placeholders[plain.untyped_storage()], Window.of(plain)
    if func is Tensor.copy_ and isinstance(target := args[0], ShardedTensor):
        if window != target._window or target._store.is_materialized or not store.overwrites:
            return NotImplemented
        source = cut(plain, target._store.sharding, target._store.device, 0)
        source._store.lazy = True
        return func(target, source)
    if len(tensors) > 1 or not _can_wait(func) or (not store.overwrites and not _may_write(func)):
        return NotImplemented

    double = sharded(store, window)
    double_args, double_kwargs = replace(Tensor, lambda _: double, args, kwargs)
    result = func(*double_args, **double_kwargs)
    with internals.without_torch_functions():
        if store.is_materialized:
            settle(plain.untyped_storage())
        if result is double:
            return plain
        made = tensors_in([result])
        if not any(isinstance(t, ShardedTensor) for t in made):
            return result
        if made[0]._store is store:  # type: ignore[attr-defined]
            return func(*args, **kwargs)  # a view, which touches no memory
        store, window = result._store, result._window
        if store.is_materialized:
            return lay(window, store.local).detach()
        tensor = torch.empty_strided(
            window.shape, window.stride, dtype=window.dtype, device=store.device
        )
        placeholders[tensor.untyped_storage()] = store
        return tensor


def _may_write(func: Function) -> bool:
    """Memory from `empty` may have been filled unseen, so nothing is computed from its double."""
    return func.__name__ in (
        "constant_",
        "fill_",
        "kaiming_uniform_",
        "normal_",
        "uniform_",
        "zero_",
    )
