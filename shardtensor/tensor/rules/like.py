"""The rules for new tensors modelled on a sharded one: clones, casts, `*_like` and `new_*`."""

from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.tensor import digest, scope
from shardtensor.tensor.base import Sharded, sharded
from shardtensor.tensor.dispatch import rule
from shardtensor.tensor.operands import empty_plain, name_of, window_like
from shardtensor.tensor.storage import Role

aten = torch.ops.aten


@rule("local", aten.empty_like.default)
def empty_like(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    result = _allocate(args[0], kwargs)
    return op(empty_plain(args[0]), **kwargs) if result is None else result


@rule(
    "local",
    where=lambda op: (
        op.namespace == "aten"
        and name_of(op)
        in ("zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like")
        and "out" not in str(op)
        and "Tensor" not in str(op)
    ),
)
def filled_like(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """These are `empty_like` and then a fill or a draw."""
    return internals.run_generic_kernel(op, args, kwargs)


@rule("local", aten.clone.default, aten._to_copy.default)
def copy(op: Op, args: Args, kwargs: Kwargs) -> Any:
    (source,) = args
    if kwargs.get("device") == torch.device("meta"):
        return op(empty_plain(source, "meta"), **kwargs)
    store, window = source._store, source._window
    result = _allocate(source, kwargs) if store.cuts_for(window) is not None else None
    if result is None:
        return NotImplemented
    if store.role is Role.GRADIENT:
        result._store.role = Role.GRADIENT
    aten.copy_.default(result, source)
    if result._store.last_writer and result._store.device.type == "cpu" != store.device.type:
        store.queue.note_move(window.nbytes // store.sharding.shards)
    return result


@rule("local", aten._pin_memory.default)
def pin(op: Op, args: Args, kwargs: Kwargs) -> Any:
    return copy(op, args[:1], {"pin_memory": True}) if args[0].is_cpu else NotImplemented


@rule(
    "local", *(getattr(aten, f"new_{fill}").default for fill in ("empty", "zeros", "ones", "full"))
)
def new(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """Return a plain tensor, since `new_*` takes only a dtype and a device from its argument."""
    like = args[0]
    return op(torch.empty(0, dtype=like.dtype, device=like.device), *args[1:], **kwargs)


@rule("local", aten.new_empty_strided.default)
def new_empty_strided(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    like, shape, stride = args
    window = like._window
    # This is how autograd copies a gradient into `.grad`.
    if internals.is_accumulating_gradient() and (window.shape, window.stride) == (
        tuple(shape),
        tuple(stride),
    ):
        result = _allocate(like, kwargs)
        if result is not None:
            result._store.role = Role.GRADIENT
            return result
    return new(op, args, kwargs)


@rule("local", aten._cudnn_rnn_flatten_weight.default)
def leave_unflattened(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """Skip flattening, which shards do not allow. cuDNN then makes its own copy at each call."""
    return args[0][0].new_empty(0)


@rule("local", aten.eye.out, aten.eye.m_out)
def eye(op: Op, args: Args, kwargs: Kwargs) -> Any:
    out = kwargs["out"]
    if out.shape != (args[0], args[-1]):
        return NotImplemented
    out.zero_().diagonal().fill_(1)
    return out


def _allocate(like: Sharded, options: Kwargs) -> Sharded | None:
    """Return an unwritten tensor sharded as `like` is, or None if the result must be plain."""
    source, window = like._store, like._window
    device = options.get("device") or source.device
    if (
        source.whole is not None
        or device.type == "meta"
        or options.get("layout") not in (None, torch.strided)
        or (options.get("pin_memory") and device.type != "cpu")
        or scope.is_computing()
    ):
        return None
    if device.type != "cpu" and device.index is None:
        device = torch.device(device.type, torch.accelerator.current_device_index())
    result = window_like(window, options.get("dtype") or window.dtype, options.get("memory_format"))
    cuts = source.cuts_for(window)
    if cuts is not None and result.order == window.order:
        cuts = layout.compact_cuts(window, cuts)
    else:
        cuts = layout.row_cuts(result, source.sharding.shards)
    origin = hash((digest.of_name("like"), window.key, result.key))
    store = source.derive(cuts, result.dtype, device, origin)
    if options.get("pin_memory"):
        store.is_pinned = True
        store.allocate(0)  # raises torch's own error now if there is no accelerator
    return sharded(store, result)
