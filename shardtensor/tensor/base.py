"""The base class of sharded tensors, and the functions that put a tensor on a storage.

A sharded tensor is a `Window` (shape, strides, offset) on a flat `Storage` that is divided among
the ranks. See [Note: windows and cuts] in `layout.py`. A placeholder is a tensor that is not
sharded yet and may have no memory: see [Note: placeholders] in `construct/placeholders.py`.
"""

import functools
import sys
import weakref
from collections.abc import MutableMapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter

from shardtensor import internals, layout
from shardtensor.errors import PlacementError, UnsupportedError
from shardtensor.layout import Window
from shardtensor.tensor import scope
from shardtensor.tensor.storage import Role, Storage

# For each placeholder's storage: the tensors on it, by `id`.
placeholders: "weakref.WeakKeyDictionary[Storage, Any]" = weakref.WeakKeyDictionary()
# The memory of each placeholder that has turned plain, keyed by its former storage's `Digest`.
former_placeholders: "weakref.WeakValueDictionary[Any, Any]" = weakref.WeakValueDictionary()

SAVE_REMEDY = (
    "To save a model, use shardtensor.save(), shardtensor.hf.save_pretrained(), "
    "shardtensor.hf.Trainer or shardtensor.lightning.ShardTensorStrategy. For a library's own "
    "save, enter `with shardtensor.gathered(model, only_rank=0):` on all ranks, and call it on "
    "rank 0."
)

OWN_ATTRIBUTES = (
    "_store",
    "_window",
    "_is_param",
    "_is_copy",
    "_leaf",
    "_is_for_writing",
    "_saved_memory",
    "_replaced",
)
# The descriptor that gives a tensor's real `__dict__`.
_ATTRIBUTES: Any = vars(Tensor)["__dict__"]


class _UserAttributes(dict[str, Any]):
    """A tensor's `__dict__` without our own entries. A change to it reaches the tensor."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__(item for item in real.items() if item[0] not in OWN_ATTRIBUTES)
        self._real = real

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._real[name] = value

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        del self._real[name]

    def __reduce__(self) -> Any:
        return dict, (dict(self),)

    # Those of `dict` would pass by the two methods above.
    update, setdefault = MutableMapping.update, MutableMapping.setdefault

    def pop(self, name: str, *default: Any) -> Any:
        if name in self:
            del self._real[name]
        return super().pop(name, *default)

    def clear(self) -> None:
        for name in list(self):
            del self[name]


def _is_called_by_library() -> bool:
    """Whether our caller's caller is in torch or in this package, which need the real thing."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(("shardtensor.", "torch."))


class Sharded(Tensor):
    """The base of `ShardedTensor`. The rules import this, since that class imports them."""

    # `ShardedTensor` and `DeferredTensor`. Every instance is one of the two.
    _public_class: ClassVar[Any]
    _deferred_class: ClassVar[Any]
    _store: Storage
    _window: Window
    _is_param: bool
    # The training engine's state for a leaf that has required a gradient.
    _leaf: Any = None
    # A `private.Replaced`, if this rank has assigned to `.data` and the others have not.
    _replaced: Any = None
    # Whether it is a parameter of a copy of a DDP model. See [Note: copies of a DDP model].
    _is_copy = False
    # A `copying.SaverCopy`, once a library has asked for the memory of this tensor or of a view.
    _saved_memory: Any = None

    @property
    def __dict__(self) -> dict[str, Any]:
        """Scripts copy this from one parameter to another, which must not get its storage too."""
        attributes = _ATTRIBUTES.__get__(self)
        return attributes if _is_called_by_library() else _UserAttributes(attributes)

    @__dict__.setter
    def __dict__(self, attributes: dict[str, Any]) -> None:
        if not _is_called_by_library():
            attributes = attributes | {n: v for n, v in vars(self).items() if n in OWN_ATTRIBUTES}
        _ATTRIBUTES.__set__(self, attributes)

    # The most frequently read attributes bypass `__torch_function__`, for speed.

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


class Place:
    """A tensor's storage and window, for a queued operator: `.data =` may change the tensor's."""

    __slots__ = ("_store", "_window")

    def __init__(self, store: Storage, window: Window) -> None:
        self._store, self._window = store, window

    @staticmethod
    def of_all(store: Storage) -> "Place":
        return Place(store, Window.flat(0, store.numel, store.dtype))


Placed = Sharded | Place


class FromShards:
    """Marks the classes of gathered tensors, whose `__torch_function__` comes before ours."""

    __slots__ = ()


class Unsharded(FromShards, Parameter):
    """The whole, plain parameter that a wrapped module holds while it computes."""

    __slots__ = ("holder", "sharded")
    sharded: Any
    # The `UnshardedUnit` whose buffer this parameter is a view of, while it has memory.
    holder: Any


def sharded_of(parameter: Any) -> Any:
    """Return the sharded parameter of an `Unsharded` one, and anything else unchanged."""
    return parameter.sharded if isinstance(parameter, Unsharded) else parameter


def sharded(store: Storage, window: Window) -> Any:
    """A new `ShardedTensor` for `window` on `store`."""
    if (cls := Sharded._public_class if store.family is None else None) is not None:
        scope.install_hooks()
    if (anchor := store.anchor) is None:
        nbytes = store.numel * store.dtype.itemsize
        anchor = store.anchor = internals.make_anchor(nbytes, store.device)
        if store.first is not None and (first := store.first()) is not None:
            internals.share_storage(first, anchor)
    place = window.shape, window.stride, window.offset, window.dtype
    tensor = internals.make_wrapper(cls or Sharded._deferred_class, *place, store.device, anchor)
    bind(tensor, store, window)
    if window.conj or window.neg:
        internals.set_lazy_bits(tensor, window.conj, window.neg)
    return tensor


def first_tensor_on(store: Storage, window: Window) -> Any:
    """Like `sharded`, but puts off making `Storage.anchor`, which most gradients never need."""
    place = window.shape, window.stride, 0, window.dtype
    tensor = internals.make_wrapper(Sharded._public_class, *place, store.device, None)
    tensor._store, tensor._window, store.first = store, window, weakref.ref(tensor)
    return tensor


def rebind(tensor: Sharded, store: Storage, window: Window) -> None:
    """Give `tensor` another window, and perhaps storage. Its existing views do not follow."""
    if store is not tensor._store or window != tensor._window:
        tensor._store.drop_plan()
    with torch.inference_mode(tensor.is_inference()):
        internals.copy_metadata(tensor, sharded(store, window))
    unbind(tensor)
    bind(tensor, store, window)


def bind(tensor: Sharded, store: Storage, window: Window) -> None:
    tensor._store, tensor._window = store, window
    if store.role is Role.PLACEHOLDER:
        placeholders.setdefault(store, weakref.WeakValueDictionary())[id(tensor)] = tensor


def unbind(tensor: Sharded) -> None:
    """Call this before `tensor` leaves its storage."""
    if tensor._store.first is not None and tensor._store.first() is tensor:
        tensor._store.first = None
    if tensor._store.role is Role.PLACEHOLDER:
        placeholders.get(tensor._store, {}).pop(id(tensor), None)


def sharded_dim(tensor: Sharded) -> int | None:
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
def sharded_class(plain: type) -> Any:
    """The class that an instance of `plain` has once it is sharded."""
    if plain in (Tensor, Parameter):
        return Sharded._public_class
    if issubclass(plain, Sharded):
        return plain
    # Reuse the name: PEFT, for one, recognises bitsandbytes' classes by their names.
    derived = type(plain.__name__, (Sharded._public_class, plain), {})
    ForkingPickler.register(derived, refuse_other_process)
    return derived


def plain_class(tensor: Sharded) -> type[Tensor]:
    if (base := type(tensor).__bases__[-1]) is Sharded:
        return Parameter if tensor._is_param else Tensor
    return base


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in OWN_ATTRIBUTES}


def refuse_memory(tensor: Sharded, action: str) -> NoReturn:
    raise UnsupportedError(
        f"{action} needs the memory of {tensor._store.name}, and no rank has all of it. Use "
        f"`.full_tensor()` for a plain copy, or `.to_local()` for this rank's part. {SAVE_REMEDY}"
    )


def refuse_other_process(tensor: Sharded) -> NoReturn:
    raise UnsupportedError(
        f"Sending a tensor to another process needs the memory of {tensor._store.name}, and no "
        "rank has all of it. If that is a DataLoader's worker, and its dataset or collator holds a "
        "model, as DataCollatorForSeq2Seq(model=...) does, give that a copy that was built under "
        '`torch.device("meta")`, or pass multiprocessing_context="fork" if the worker reads '
        "no weights. Otherwise send `.full_tensor()`."
    )
