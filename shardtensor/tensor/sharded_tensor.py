"""`ShardedTensor`: the methods of a sharded tensor, and its entry points into the rules."""

import weakref
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement
from torch.nn import Parameter

from shardtensor import internals
from shardtensor.comm import callsite
from shardtensor.errors import UsageError
from shardtensor.tensor import (
    assign,
    building,
    chunks,
    copying,
    dispatch,
    display,
    fallback,
    parts,
    torch_function,
)
from shardtensor.tensor.base import (
    FromShards,
    Sharded,
    refuse_memory,
    refuse_other_process,
    sharded_class,
    sharded_dim,
)
from shardtensor.tensor.deferred_storage import make_plain
from shardtensor.tensor.deferred_tensor import DeferredTensor
from shardtensor.tensor.plain import needs_memory
from shardtensor.tensor.storage import Role, Storage

if TYPE_CHECKING:
    import numpy as np
    from torch.distributed.device_mesh import DeviceMesh

# `data_ptr()` hands out fake addresses from here. No processor maps them, so any use faults.
_next_address = 0x40F0 << 48
_addresses: "weakref.WeakKeyDictionary[Storage, int]" = weakref.WeakKeyDictionary()
_DETACH = torch.ops.aten.detach.default
_HIGHER_PRIORITY = FromShards, DeferredTensor


class ShardedTensor(Sharded):
    """A tensor of which each rank holds a part, and which behaves like the whole.

    Make one with `shardtensor.init()`, `shardtensor.shard()` or `ShardedTensor.from_dtensor()`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is Tensor and args[0].is_meta:
            # accelerate's `init_empty_weights` rebuilds a parameter by calling its class.
            return (Parameter if cls is ShardedTensor else cls.__bases__[-1])(*args, **kwargs)
        if cls is not ShardedTensor:  # PEFT calls a quantised weight's class to make another
            return cls.__bases__[-1](*args, **kwargs)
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
        if len(types) > 1 and any(issubclass(kind, _HIGHER_PRIORITY) for kind in types):
            return NotImplemented
        with internals.without_subclass_functions():
            return torch_function.call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: internals.Op, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with internals.without_torch_functions():
            result = dispatch.run(op, args, kwargs or {})
        if op is _DETACH and (made := callsite.class_being_made(by_torch=False)):
            result.__class__, vars(result)["_is_param"] = sharded_class(made), True
        return result

    @property
    def data(self) -> Tensor:
        with internals.without_subclass_functions():
            alias = super().data
        vars(alias)["_is_for_writing"] = True
        return alias

    @data.setter
    def data(self, source: Tensor) -> None:
        # Torch's own setter would copy the metadata and drop the values.
        if not isinstance(source, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(source).__name__}")
        make_plain([source])
        assign.set_data(self, source)

    @property
    def _is_param(self) -> bool:
        return self.__dict__.get("_is_param", False)

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        self.__dict__["_is_param"] = value
        # `Parameter.__new__` sets this flag instead of making an instance of the subclass called.
        if made := callsite.class_being_made(by_torch=True):
            self.__class__ = sharded_class(made)
            assign.take_ownership(self)

    # Conversions

    def full_tensor(self) -> Tensor:
        """A plain copy of the whole tensor. It is quickest if all ranks call this together."""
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

    # Methods that never reach the dispatcher

    @needs_memory
    def tolist(self) -> Any:
        return fallback.read_values(self, "tolist()").tolist()

    @needs_memory
    def numpy(self, *, force: bool = False) -> "np.ndarray":
        """The values as an array. It is read-only unless it can share the tensor's memory."""
        values = fallback.read_values(self, "numpy()").requires_grad_(self.requires_grad)
        array = values.numpy(force=force)
        store = self._store
        if store.whole is None and len(store.sharding.ranks) > 1:
            array.flags.writeable = False
        elif store.whole is None:
            store.expose()
        return array

    @needs_memory
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> "np.ndarray":
        array = self.numpy()
        return array.astype(dtype or array.dtype, copy=bool(copy))

    @needs_memory
    def __format__(self, spec: str) -> str:
        if self._window.shape:
            return object.__format__(self, spec)
        return format(fallback.read_values(self, "format()").item(), spec)

    @needs_memory
    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return display.describe(self)

    @needs_memory
    def data_ptr(self) -> int:
        """A real address if this rank has all the memory, or else a fake one that shows ties."""
        global _next_address
        store, window = self._store, self._window
        if store.is_resident and self.is_materialized:
            base = store.resident.data_ptr()
        elif _base(self)._saved_memory or (self.is_cpu and _is_computed_by_script(self)):
            base = self.untyped_storage().data_ptr()
        elif (base := _addresses.setdefault(store, _next_address)) == _next_address:
            _next_address += (store.numel * store.dtype.itemsize // 512 + 1) * 512
        return base + window.offset * window.dtype.itemsize if window.numel else 0

    @needs_memory
    def untyped_storage(self) -> torch.UntypedStorage:
        """The memory, for code that saves. A state dict's entry gets a copy until the next step."""
        if not (_is_state_dict_entry(self) or _is_computed_by_script(self)):
            return _memory(self, "untyped_storage()").untyped_storage()
        # Views share the copy, since savers compare their addresses to see whether they overlap.
        base = _base(self)
        base._saved_memory = base._saved_memory or copying.SaverCopy()
        return base._saved_memory.of(self._store)

    @needs_memory
    def storage(self) -> Any:
        return _memory(self, "storage()").storage()

    @needs_memory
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

    @needs_memory
    def share_memory_(self) -> NoReturn:
        refuse_memory(self, "share_memory_()")

    @needs_memory
    def apply_(self, callable: Callable[..., Any]) -> Tensor:
        return self.copy_(self.full_tensor().apply_(callable))

    @needs_memory
    def map_(self, other: Tensor, callable: Callable[..., Any]) -> Tensor:
        other = other.full_tensor() if isinstance(other, ShardedTensor) else other
        return self.copy_(self.full_tensor().map_(other, callable))

    @needs_memory
    def as_subclass(self, cls: Any) -> Any:
        if cls not in (Tensor, ShardedTensor):
            refuse_memory(self, f"as_subclass({cls.__name__})")
        return self[...]

    def __copy__(self) -> Tensor:
        return copying.shallow_copy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copying.deep_copy(self, memo)

    @needs_memory
    def __reduce_ex__(self, protocol: Any) -> Any:
        return copying.reduce_to_plain(self, protocol)


def _is_state_dict_entry(tensor: ShardedTensor) -> bool:
    """Whether it is a detached parameter. `.data` does not count: callers may write to that."""
    return tensor._store.role is Role.PARAMETER and _is_detached(tensor)


def _is_computed_by_script(tensor: ShardedTensor) -> bool:
    """Whether the script computed it, as it does when it casts or averages a state dict."""
    store = tensor._store
    return store.site is not None and store.role is Role.RESULT and _is_detached(tensor)


def _is_detached(tensor: ShardedTensor) -> bool:
    store = tensor._store
    if building.now.ranks or store.is_resident or store.sharding.index is None:
        return False
    with internals.without_torch_functions():
        base = _base(tensor)
        return not (tensor.requires_grad or base._is_param or "_is_for_writing" in vars(base))


def _base(tensor: ShardedTensor) -> Any:
    with internals.without_torch_functions():
        return internals.base_of(tensor)


def _memory(tensor: ShardedTensor, action: str) -> Tensor:
    store = tensor._store
    if store.whole is None and len(store.sharding.ranks) > 1:
        refuse_memory(tensor, action)
    if store.whole is None:
        store.expose()
    return fallback.read_values(tensor, action)


Sharded._public_class = ShardedTensor
ForkingPickler.register(ShardedTensor, refuse_other_process)
internals.allow_foreach(ShardedTensor)
