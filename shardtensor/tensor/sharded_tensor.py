"""`ShardedTensor`: a window on a sharded storage, and its Python surface."""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement
from torch.nn import Parameter

from shardtensor import internals, layout
from shardtensor.errors import PlacementError, UnsupportedError, UsageError
from shardtensor.layout import Window
from shardtensor.tensor.storage import Role, Storage

if TYPE_CHECKING:
    import numpy as np
    from torch.distributed.device_mesh import DeviceMesh

# No processor maps these addresses, so a kernel that is handed one faults at once.
_next_address = 0x40F0 << 48
_addresses: "weakref.WeakKeyDictionary[Storage, int]" = weakref.WeakKeyDictionary()
# The tensors on each storage whose role is `PLACEHOLDER`, by their `id`.
placeholders: "weakref.WeakKeyDictionary[Storage, Any]" = weakref.WeakKeyDictionary()

_DETACH = torch.ops.aten.detach.default

SAVE_REMEDY = (
    "To save a model, use shardtensor.save(), shardtensor.hf.save_pretrained(), "
    "shardtensor.hf.Trainer or shardtensor.lightning.ShardTensorStrategy. For a library's own "
    "save, enter `with shardtensor.gathered(model, only_rank=0):` on all ranks, and call it on "
    "rank 0."
)

OWN_ATTRIBUTES = ("_store", "_window", "_is_param", "_is_watched", "_skips_hooks")


class ShardedTensor(Tensor):
    """A tensor of which each rank holds a part, and which behaves like the whole.

    Make one with `shardtensor.init()`, `shardtensor.shard()` or `ShardedTensor.from_dtensor()`.
    """

    _store: Storage
    _window: Window
    _is_watched = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is Tensor and args[0].is_meta:
            # As accelerate's `init_empty_weights` remakes a parameter from its class.
            own = {name: value for name, value in kwargs.items() if name not in OWN_ATTRIBUTES}
            return (Parameter if cls is ShardedTensor else cls.__bases__[-1])(*args, **own)
        raise UsageError(
            "A ShardedTensor is not made by calling its class. Use shardtensor.shard(tensor), "
            "and torch.nn.Parameter(...) around that for a parameter."
        )

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.is_complex and args:
            return args[0]._window.dtype.is_complex
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(cls.__torch_function__)(func, types, args, kwargs)
        if len(types) > 1 and any(issubclass(kind, StandIn) for kind in types):
            return NotImplemented
        with internals.without_subclass_functions():
            return torch_function.call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: internals.Op, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with internals.without_torch_functions():
            result = dispatch.run(op, args, kwargs or {})
        caller = sys._getframe().f_back if op is _DETACH else None
        made = caller and "_make_subclass" in caller.f_code.co_names and caller.f_locals.get("cls")
        # A `Parameter` subclass that calls that itself needs the result to have its class.
        if isinstance(made, type) and issubclass(made, Parameter):
            result.__class__, vars(result)["_is_param"] = sharded_class(made), True
        return result

    # The most common questions skip `__torch_function__`.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._window.shape

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._window.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._store.device

    is_sparse = False
    grad = internals.without_torch_function(Tensor.grad)

    @property
    def data(self) -> Tensor:
        with internals.without_subclass_functions():
            return super().data

    @data.setter
    def data(self, source: Tensor) -> None:
        # Torch's own setter would copy the metadata and drop the values.
        if not isinstance(source, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(source).__name__}")
        assign.set_data(self, source)

    @property
    def _is_param(self) -> bool:
        return self.__dict__.get("_is_param", False)

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        self.__dict__["_is_param"] = value
        # `Parameter.__new__` sets this flag in place of making an instance of the class called.
        caller = sys._getframe(1)
        if caller.f_code is Parameter.__new__.__code__:
            self.__class__ = sharded_class(caller.f_locals["cls"])
            assign.take_ownership(self)

    # The parts and the whole

    def full_tensor(self) -> Tensor:
        """A plain copy of the whole tensor, on every rank. All ranks must call this."""
        with internals.without_subclass_functions():
            return parts.full_tensor(self)

    def to_local(self) -> Tensor:
        """This rank's part as a plain tensor that shares its memory, as on a DTensor."""
        with internals.without_subclass_functions():
            return parts.to_local(self)

    @property
    def is_materialized(self) -> bool:
        """False while `init(lazy=True)` has put off allocating and filling this rank's part."""
        return self._store.is_materialized or not self._store.lazy

    @property
    def device_mesh(self) -> "DeviceMesh":
        return self._store.sharding.device_mesh(self._store.device.type)

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self._store.sharding.placements(sharded_dim(self))

    def to_dtensor(self, placements: Sequence[Placement] | None = None) -> DTensor:
        """A DTensor on the same memory or, with other `placements`, a redistributed copy."""
        return parts.to_dtensor(self, placements)

    @staticmethod
    def from_dtensor(dtensor: DTensor) -> "ShardedTensor":
        """A sharded tensor on the memory of a DTensor placed as `Shard(0)` or `Replicate()`."""
        return parts.from_dtensor(dtensor)

    # What `torch.distributed.checkpoint` asks of a sharded tensor

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        return chunks.write_items(self, key)

    def __create_chunk_list__(self) -> list[Any]:
        return chunks.chunks(self)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return chunks.chunk_at(self, index)

    # What never reaches the dispatcher

    def tolist(self) -> Any:
        return fallback.read_values(self, "tolist()").tolist()

    def numpy(self, *, force: bool = False) -> "np.ndarray":
        """The values as an array. It is read-only unless it can share the tensor's memory."""
        values = fallback.read_values(self, "numpy()").requires_grad_(self.requires_grad)
        array = values.numpy(force=force)
        store = self._store
        if store.whole is None and len(store.sharding.ranks) > 1:
            array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> "np.ndarray":
        array = self.numpy()
        return array.astype(dtype or array.dtype, copy=bool(copy))

    def __format__(self, spec: str) -> str:
        if self._window.shape:
            return object.__format__(self, spec)
        return format(fallback.read_values(self, "format()").item(), spec)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return display.describe(self)

    def data_ptr(self) -> int:
        """The real address if all the memory is here; otherwise one that only tells ties apart."""
        global _next_address
        store, window = self._store, self._window
        if store.is_resident and self.is_materialized:
            base = store.resident.data_ptr()
        elif (base := _addresses.setdefault(store, _next_address)) == _next_address:
            _next_address += (store.numel * store.dtype.itemsize // 512 + 1) * 512
        return base + window.offset * window.dtype.itemsize if window.numel else 0

    def untyped_storage(self) -> torch.UntypedStorage:
        return _memory(self, "untyped_storage()").untyped_storage()

    def storage(self) -> Any:
        return _memory(self, "storage()").storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return (
            _memory(self, "DLPack").requires_grad_(self.requires_grad).__dlpack__(*args, **kwargs)
        )

    @property
    def __cuda_array_interface__(self) -> Any:
        if not self.is_cuda:
            raise AttributeError("__cuda_array_interface__")
        return _memory(self, "__cuda_array_interface__").__cuda_array_interface__

    def is_shared(self) -> bool:
        return False

    def share_memory_(self) -> NoReturn:
        _refuse(self, "share_memory_()")

    def apply_(self, callable: Callable[..., Any]) -> Tensor:
        return self.copy_(self.full_tensor().apply_(callable))

    def map_(self, other: Tensor, callable: Callable[..., Any]) -> Tensor:
        other = other.full_tensor() if isinstance(other, ShardedTensor) else other
        return self.copy_(self.full_tensor().map_(other, callable))

    def __copy__(self) -> Tensor:
        return copying.shallow_copy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copying.deep_copy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copying.reduce_to_plain(self, protocol)


class StandIn(Parameter):
    """A plain parameter that a wrapped module holds for a while in place of a sharded one."""

    __slots__ = ("sharded",)
    sharded: ShardedTensor


def behind(parameter: Any) -> Any:
    """The sharded parameter that this one stands in for, or else this one."""
    return parameter.sharded if isinstance(parameter, StandIn) else parameter


def sharded(store: Storage, window: Window) -> ShardedTensor:
    """A new tensor for `window` on `store`."""
    tensor = internals.make_wrapper(
        ShardedTensor, window.shape, window.stride, window.offset, window.dtype, store.device
    )
    bind(tensor, store, window)
    if window.conj or window.neg:
        internals.set_lazy_bits(tensor, window.conj, window.neg)
    return tensor


def rebind(tensor: ShardedTensor, store: Storage, window: Window) -> None:
    """Make `tensor` another window, perhaps on another storage. Its views keep the old one."""
    with torch.inference_mode(tensor.is_inference()):
        internals.copy_metadata(tensor, sharded(store, window))
    bind(tensor, store, window)


def bind(tensor: ShardedTensor, store: Storage, window: Window) -> None:
    tensor._store, tensor._window = store, window
    if store.role is Role.PLACEHOLDER:
        placeholders.setdefault(store, weakref.WeakValueDictionary())[id(tensor)] = tensor


def sharded_dim(tensor: ShardedTensor) -> int | None:
    """The `dim` of the `Shard(dim)` that describes `tensor`, or None if it is replicated."""
    store, window = tensor._store, tensor._window
    if store.sharding.shard_dim is None:
        return None
    cuts = layout.rescale(store.cuts, store.dtype.itemsize, window.dtype.itemsize)
    dim = None if cuts is None else layout.chunked_dim(window, cuts)
    if dim is None and store.sharding.shards > 1:
        raise PlacementError(
            f"This view of {store.name}, of shape {tuple(window.shape)}, is not spread over the "
            "ranks in even chunks, so no DTensor placement describes it. Use `.full_tensor()`, or "
            "ask the parameter itself."
        )
    return dim


@functools.cache
def sharded_class(plain: type) -> type[ShardedTensor]:
    """The class that an instance of `plain` has once it is sharded."""
    if plain in (Tensor, Parameter):
        return ShardedTensor
    if issubclass(plain, ShardedTensor):
        return plain
    derived = type(f"Sharded{plain.__name__}", (ShardedTensor, plain), {})
    ForkingPickler.register(derived, _refuse_other_process)
    return derived


def plain_class(tensor: ShardedTensor) -> type[Tensor]:
    if type(tensor) is ShardedTensor:
        return Parameter if tensor._is_param else Tensor
    return type(tensor).__bases__[-1]


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in OWN_ATTRIBUTES}


def _memory(tensor: ShardedTensor, action: str) -> Tensor:
    store = tensor._store
    if store.whole is None and len(store.sharding.ranks) > 1:
        _refuse(tensor, action)
    return fallback.read_values(tensor, action)


def _refuse(tensor: ShardedTensor, action: str) -> NoReturn:
    raise UnsupportedError(
        f"{action} needs the memory of {tensor._store.name}, and no rank has all of it. Use "
        f"`.full_tensor()` for a plain copy, or `.to_local()` for this rank's part. {SAVE_REMEDY}"
    )


def _refuse_other_process(tensor: ShardedTensor) -> NoReturn:
    _refuse(tensor, "Sending a tensor to another process")


ForkingPickler.register(ShardedTensor, _refuse_other_process)
internals.allow_foreach(ShardedTensor)

# These need the class, and its methods need them.
from shardtensor.tensor import (  # noqa: E402
    assign,
    chunks,
    copying,
    dispatch,
    display,
    fallback,
    parts,
    torch_function,
)
