"""Running a torch function on plain, gathered copies of its sharded arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.comm import callsite
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import digest, gradients, saved
from shardtensor.tensor.fallback import read_values, write_back
from shardtensor.tensor.operands import replace, tensors_in
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.tensor.storage import Storage

Function = Callable[..., Any]

# These write to arguments without counting the write, which only the dispatcher's fallback knows.
HIDDEN_WRITES = {
    "batch_norm",
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_batch_norm_with_update",
    "instance_norm",
}


def activation_dtypes(tensors: list[Tensor]) -> set[torch.dtype]:
    plain = (t for t in tensors if not isinstance(t, ShardedTensor))
    return {t.dtype for t in plain if t.is_floating_point() and t.dim()}


def call_on_copies(func: Function, args: Args, kwargs: Kwargs) -> Any:
    name = f"torch.{func.__name__}"
    gradients.warn_of_plain_parameters()
    gathered: dict[Storage, tuple[saved.SavedStorage, Tensor, int]] = {}
    copies: dict[int, Tensor] = {}
    args, kwargs, dtype = _apply_precision(args, kwargs)

    def gather(tensor: ShardedTensor) -> Tensor:
        store = tensor._store
        if store not in gathered:
            handle, buffer = saved.gather_once(store, name)
            gathered[store] = handle, buffer, internals.write_count(buffer)
        if id(tensor) not in copies:
            handle, buffer, _ = gathered[store]
            handle.watch(tensor)
            copy = gradients.stand_in(tensor, layout.lay(tensor._window, buffer).detach())
            copies[id(tensor)] = copy.to(dtype) if dtype and compute_dtype(tensor) else copy
        return copies[id(tensor)]

    with internals.outside_transforms():
        plain_args, plain_kwargs = replace(ShardedTensor, gather, args, kwargs)
    with saved.NotSaving():
        result = func(*plain_args, **plain_kwargs)
    for store, (handle, buffer, writes) in gathered.items():
        if internals.write_count(buffer) != writes:  # as by `embedding(max_norm=...)`
            with torch.no_grad():
                everything = layout.Window.flat(0, store.numel, store.dtype)
                write_back(store, everything, buffer, 0, name, digest.of_values(buffer))
            handle.version = store.digest.version
    return result


def compute_dtype(tensor: ShardedTensor) -> torch.dtype | None:
    trainer = tensor._store.trainer
    return trainer.compute_dtype if trainer else None


def _apply_precision(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs, torch.dtype | None]:
    """For a weight that is used outside its unit: the arguments, and the dtype to cast it to."""
    tensors = tensors_in(args, kwargs)
    weight = next((t for t in tensors if isinstance(t, ShardedTensor) and compute_dtype(t)), None)
    if weight is None or (trainer := weight._store.trainer) is None:
        return args, kwargs, None
    dtype, found = trainer.compute_dtype, activation_dtypes(tensors)
    if found == {dtype}:  # as for a loss that is computed after forward
        return args, kwargs, dtype
    if callsite.module_call() is None or (found and not trainer.casts_inputs):
        return args, kwargs, None
    return *replace(
        Tensor, lambda t: t.to(dtype) if activation_dtypes([t]) else t, args, kwargs
    ), dtype


def call_with_plain_out(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Many `out=` kernels resize or rebind their output if any argument is a subclass."""
    originals: dict[int, tuple[Tensor, ShardedTensor]] = {}

    def plain(out: ShardedTensor) -> Tensor:
        name = f"torch.{func.__name__}"
        values = read_values(out, name).clone() if out.numel() else out.new_empty(out.shape)
        originals[id(values)] = values, out
        return values

    kwargs = {**kwargs, **replace(ShardedTensor, plain, (), {"out": kwargs["out"]})[1]}
    if func.__name__ in HIDDEN_WRITES:
        result = func(*args, **kwargs)
    else:
        result = call_on_copies(func, args, kwargs)
    for values, out in originals.values():
        (out if out.shape == values.shape else out.resize_(values.shape)).copy_(values)
    if isinstance(result, Tensor):
        return originals[id(result)][1] if id(result) in originals else result
    if isinstance(result, tuple):
        return type(result)([originals[id(t)][1] if id(t) in originals else t for t in result])
    return result
