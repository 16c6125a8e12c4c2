"""`DeferredTensor`: a parameter that has no memory until DDP shards it, or something needs it.

[Note: deferred parameters]
Under `shardtensor run` a script builds its model before the mesh is known. So when a large
parameter is registered, it becomes a `DeferredTensor`, which holds a log of the writes to it in
place of memory (see [Note: placeholders] in `construct/placeholders.py`). This file decides how
each torch function runs on one, such that the script sees no difference:

- Queries, views, initialisers, loads, moves, casts and copies need no memory. Writes are logged.
- Other operators that autograd does not record run on plain memory. The tensor stays deferred.
- Before anything else, the same Python object turns into a plain tensor for good.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from shardtensor import internals
from shardtensor.comm import callsite
from shardtensor.internals import Args, Kwargs
from shardtensor.layout import Window
from shardtensor.tensor import building, copying, deferred_storage, dispatch, engine, scope
from shardtensor.tensor.base import Sharded, plain_class, rebind
from shardtensor.tensor.deferred_storage import is_deferred, make_plain
from shardtensor.tensor.functions import facts_of
from shardtensor.tensor.operands import empty_plain, replace, tensors_in

Function = Callable[..., Any]

_QUERIES = {
    *("size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride", "layout"),
    *("storage_offset", "element_size", "itemsize", "nbytes", "is_contiguous", "get_device"),
    *("is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference", "is_quantized"),
    *("is_cpu", "is_cuda", "is_xpu", "is_mps", "is_meta", "is_nested", "is_mkldnn", "is_leaf"),
    *("grad_fn", "retains_grad", "requires_grad", "requires_grad_", "detach", "detach_"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
    "_has_compatible_shallow_copy_type",
}
_VIEWS_AND_COPIES = {
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "t", "T"),
    *("transpose", "permute", "__getitem__", "narrow", "select", "chunk", "split", "unbind"),
    *("clone", "contiguous", "to", "cpu", "cuda", "xpu", "float", "double", "half", "bfloat16"),
}
_WRITES = {
    *("copy_", "fill_", "zero_", "__setitem__", "normal_", "uniform_", "erfinv_", "clamp_"),
    *("add_", "sub_", "mul_", "div_", "constant_", "kaiming_uniform_"),
}
# These modules pass tensors to C++, or inspect them, without calling any torch function.
_TRACERS = ("torch.jit", "torch._dynamo", "torch._subclasses", "torch.export", "torch._export")
# Past this many logged writes, as in a loop over rows, further writes go to real memory.
_LONGEST_LOG = 256
_DETACH, _COPY = torch.ops.aten.detach.default, torch.ops.aten.copy_.default


class DeferredTensor(Sharded):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Make a plain `Parameter`. Libraries rebuild one by calling `type(p)(...)`."""
        return Parameter(*args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        with internals.without_subclass_functions():
            if name == "is_leaf" and (optimizer := callsite.optimizer_being_made()) is not None:
                engine.current.follow(optimizer)
            tensors = tensors_in(args, kwargs)
            if name in _QUERIES or not any(map(is_deferred, tensors)):
                return func(*args, **kwargs)
            if set(types) <= {cls, Tensor} and (run := _choose_runner(func, name, tensors, kwargs)):
                stores = [t._store for t in tensors if isinstance(t, cls)]
                result = run(func, args, kwargs)
                deferred_storage.note_use(stores)
                if name in _WRITES or facts_of(func).writes:
                    _pass_on_family(*tensors)
                return result
        make_plain(tensors)
        if name in ("__repr__", "__reduce_ex__"):  # `Parameter` overrides these two
            return getattr(args[0], name)(*args[1:])
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: internals.Op, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with internals.without_torch_functions():
            if op is _DETACH and (made := callsite.class_being_made(by_torch=False)):
                (result := _values_of(args[0]).data).__class__ = made
                return result
            if op is _COPY and isinstance(args[0], cls) and _copy_later(*args[:2]):
                return args[0]
            return dispatch.run(op, args, kwargs or {})

    @property
    def __class__(self) -> Any:
        """Report the plain class to `isinstance`. If a tracer is asking, turn plain first."""
        plain = plain_class(self)
        if sys._getframe(1).f_globals.get("__name__", "").startswith(_TRACERS):
            make_plain([self])
        return plain

    @__class__.setter
    def __class__(self, cls: type) -> None:
        vars(object)["__class__"].__set__(self, cls)

    @property
    def _is_param(self) -> bool:
        return vars(self).get("_is_param", False)

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        vars(self)["_is_param"] = value
        # `Parameter.__new__` sets this flag instead of making an instance of the subclass called.
        if (made := callsite.class_being_made(by_torch=True)) not in (None, Parameter):
            make_plain([self])
            self.__class__ = made

    @property
    def data(self) -> Tensor:
        with internals.without_subclass_functions():
            return internals.get_plain_data(self)

    @data.setter
    def data(self, source: Tensor) -> None:
        with internals.without_subclass_functions():
            is_possible = isinstance(source, Tensor) and can_defer()
            is_possible = is_possible and (source.is_floating_point() or not self.requires_grad)
            if is_possible and is_deferred(source):
                return rebind(self, source._store, source._window)  # type: ignore[attr-defined]
            if is_possible and type(source) is Tensor and deferred_storage.can_hold(source):
                store = deferred_storage.materialized_on(source, self._store.family)
                rebind(self, store, Window.of(source))
                return deferred_storage.note_use([store])
        make_plain([self, source])
        self.data = source

    @property
    def grad(self) -> None:
        return None

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            make_plain([self, gradient])
            self.grad = gradient

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with internals.without_subclass_functions():
            deferred_storage.move_to_log(self._store)
            if can_defer() and not self._store.is_materialized:
                deferred_storage.make_plain_at_next_call()
                return copying.deep_copy(self, memo)
        make_plain([self])
        return copy.deepcopy(self, memo)


def can_defer() -> bool:
    """Whether deferring is safe: outside `init()`, forward, backward, tracers and torch's modes."""
    is_watched = internals.dispatch_mode() or internals.in_transform() or torch.jit.is_tracing()
    is_running = not scope.is_idle() or scope.is_computing() or torch.is_inference_mode_enabled()
    return not (is_watched or is_running or building.now.ranks or internals.is_profiling())


def _name_of(func: Function) -> str:
    name = getattr(func, "__name__", "")
    is_attribute = name in ("__get__", "__set__")
    return getattr(func.__self__, "__name__", "") if is_attribute else name  # type: ignore[attr-defined]


def _choose_runner(
    func: Function, name: str, tensors: list[Any], kwargs: Kwargs
) -> Function | None:
    """Return the function that runs this call, or None if the tensors must turn plain first."""
    facts, first = facts_of(func), tensors[0]
    # `nn.init` functions pass `tensor=` by name, and disable autograd themselves.
    is_unrecorded = facts.is_like or "tensor" in kwargs or not torch.is_grad_enabled()
    if not (is_unrecorded or not any(t.requires_grad for t in tensors)):
        return None
    if "out" in kwargs or not can_defer():
        return None
    if facts.is_like:
        return _on_empty_tensors
    if is_deferred(first) and name in _VIEWS_AND_COPIES:
        return _log
    if is_deferred(first) and name in _WRITES and not first._store.is_materialized:
        return _log if first._store.contents.length < _LONGEST_LOG else _on_memory
    return _on_memory if facts.reads_values or facts.writes or name in _WRITES else None


def _log(func: Function, args: Args, kwargs: Kwargs) -> Any:
    return func(*args, **kwargs)


def _on_empty_tensors(func: Function, args: Args, kwargs: Kwargs) -> Any:
    args, kwargs = replace(DeferredTensor, empty_plain, args, kwargs)
    return func(*args, **kwargs)


def _on_memory(func: Function, args: Args, kwargs: Kwargs) -> Any:
    pairs = {id(t): (t, _values_of(t)) for t in tensors_in(args, kwargs) if is_deferred(t)}
    args, kwargs = replace(DeferredTensor, lambda t: pairs[id(t)][1], args, kwargs)
    result = func(*args, **kwargs)
    return next((tensor for tensor, values in pairs.values() if values is result), result)


def _values_of(tensor: Any) -> Tensor:
    with internals.outside_user_modes():
        return tensor._store.view(tensor._window)


def _pass_on_family(target: Any, *operands: Any) -> None:
    """A weight that is written from another, as a moving average is, counts as a copy of it."""
    for source in filter(is_deferred, operands if is_deferred(target) else ()):
        if source.numel() == source._store.numel == target._store.numel:
            target._store.family = source._store.family


def _copy_later(target: DeferredTensor, source: Any) -> bool:
    """Log a copy from plain memory, if possible. The rules log copies from deferred tensors."""
    store = target._store
    if is_deferred(source):
        deferred_storage.move_to_log(source._store)
        if target._window.covers(store.numel, store.dtype):
            store.family = source._store.family
        source = _values_of(source) if source._store.is_materialized else None
    if type(source) not in (Tensor, Parameter) or store.is_materialized:
        return False
    is_simple = source.layout is torch.strided and not (source.is_meta or source.is_quantized)
    is_simple = is_simple and store.cuts_for(target._window) is not None and not source.is_complex()
    if not (is_simple and source.shape == target.shape and target.dtype is store.dtype):
        return False
    deferred_storage.load(target, source.resolve_neg())
    return True


Sharded._deferred_class = DeferredTensor
