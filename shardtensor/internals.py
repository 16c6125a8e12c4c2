"""Every use of torch's private API, each behind one name and tested in `test_internals.py`."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Op = torch._ops.OpOverload
T = TypeVar("T", bound=Tensor)

# Contexts in which `__torch_function__` is skipped: for subclasses alone, or for modes as well.
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
without_torch_functions = torch._C.DisableTorchFunction

# The code of the frame that is on the stack for as long as a module is being called.
MODULE_CALL = torch.nn.Module._call_impl.__code__

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BASE_DATA: Any = torch._C.TensorBase.__dict__["data"]


@contextlib.contextmanager
def outside_user_modes() -> Iterator[None]:
    """Run as if no torch function mode, `inference_mode` or autograd were in force."""
    with without_torch_functions(), torch.inference_mode(False), torch.no_grad():
        yield


def make_wrapper(
    cls: type[T],
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
) -> T:
    """A tensor with this metadata and no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, stride, offset, None, dtype, device=device)  # type: ignore[arg-type, return-value]


def set_lazy_bits(tensor: Tensor, conj: bool, neg: bool) -> None:
    """Mark `tensor` as conjugated or negated, without touching its memory."""
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)


def copy_metadata(target: Tensor, source: Tensor) -> None:
    """Give the wrapper `target` the shape, strides, dtype and device of the wrapper `source`."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.Python).add(
        torch._C.DispatchKey.PythonTLSSnapshot
    )
    with without_torch_functions(), torch._C._ExcludeDispatchKeyGuard(keys):
        _BASE_DATA.__set__(target, source)


def swap_implementations(first: Tensor, second: Tensor) -> None:
    """Exchange what two Python objects stand for.

    Unlike `torch.utils.swap_tensors`, this works while weak references are alive, as in `nn.LSTM`.
    """
    torch._C._swap_tensor_impl(first, second)  # type: ignore[attr-defined]


def is_held_by_torch(tensor: Tensor) -> bool:
    """Whether a view or an autograd graph refers to `tensor`."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def tensors_on_memory_of(tensor: Tensor) -> int:
    """How many tensors, this one included, share the memory of the plain `tensor`."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def write_count(tensor: Tensor) -> int:
    """Autograd's count of the in-place writes to `tensor` and its views."""
    return 0 if tensor.is_inference() else tensor._version


def schema(op: Op) -> torch.FunctionSchema:
    return op._schema


def aten_operators() -> list[Op]:
    """Every overload that the dispatcher knows in the aten namespace."""
    names = (n[6:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::"))
    parts = (name.partition(".") for name in sorted(names))
    return [getattr(getattr(torch.ops.aten, a), b or "default") for a, _, b in parts]


def is_composite(op: Op) -> bool:
    """Whether `op` is defined in terms of other operators, with no kernel of its own."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(op.name())
        and has_kernel(op.name(), _COMPOSITE)
        and not has_kernel(op.name(), "CPU")
    )


def decompose(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the C++ definition of a composite operator."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_id() -> int:
    """A number that tells the running backward pass from all others."""
    return torch._C._current_graph_task_id()


def is_accumulating_gradient() -> bool:
    """Whether backward has reached a leaf, and runs its hooks or adds to its `.grad`."""
    return isinstance(torch._C._current_autograd_node(), torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def after_backward(callback: Any) -> None:
    """Call `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def active_pack_hook() -> Any:
    """The pack function of the innermost `saved_tensors_hooks`, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks else None


def allow_foreach(cls: type) -> None:
    """Let optimizers and gradient clipping choose their `foreach` path for `cls`."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for_optimizers.append(cls)
    for_clipping.append(cls)  # type: ignore[arg-type]


def default_store() -> dist.Store:
    """The key-value store on which the default process group met."""
    return dist.distributed_c10d._get_default_store()
