"""Keeping gathered weights out of what autograd saves.

[Note: saved weights]
Autograd saves the weights that backward needs, which would keep the whole model on every rank. So
while a model computes, a hook looks at each tensor that is saved. If that lies in gathered memory,
only its place in the storage is saved, and backward gathers the values again. The copies that
autocast makes of gathered weights are treated likewise.

Other tensors go on to the hooks that were in force before, such as those of activation offloading
or checkpointing. A checkpoint must see the same tensors when it recomputes. So we withhold from it
only the weights that were gathered inside it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.layout import Window
from shardtensor.tensor.base import Sharded, Unsharded
from shardtensor.training import copies
from shardtensor.training.autograd.backward import Backward
from shardtensor.training.autograd.weight_functions import FunctionWatch
from shardtensor.training.copies import Holder, SavingCall, WholeCopy

_TO_COPY = torch.ops.aten._to_copy.default
_write_count = internals.plain_write_count


class Saving(internals.PassingHook):
    """The saved-tensor hooks for one call of a wrapped module, or of a function on shards."""

    def __init__(self, call: SavingCall, units: Sequence[Holder | None]) -> None:
        """`units` hold the weights that were gathered for this call."""
        self._call, self._units = call, units
        self._around = call.saving()  # a strong reference, to keep the enclosing call's alive
        self._casts: list[_Cast] = []
        self._is_on = False

    @staticmethod
    def innermost() -> "Saving | None":
        """The `Saving` whose hooks are in force, unless another library's are on top of them."""
        hooks = internals.saved_tensor_hooks()
        return hooks[0] if hooks and isinstance(hooks[0], Saving) else None

    def begin(self) -> None:
        if torch.is_grad_enabled() and internals.can_hook_saved_tensors():
            if (outer := Saving.innermost()) is None:
                self.others = internals.saved_tensor_hooks()
            else:
                self.others, self._units = outer.others, [*self._units, *outer._units]
            internals.push_saved_tensor_hooks(self, self._unpack)
            self._is_on = True

    def end(self) -> None:
        while self._casts:
            self._casts.pop().retire()
        if self._is_on:
            self._is_on, self._units = False, ()
            self._remove_hooks()

    def run(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a function on gathered weights, and note the copies that autocast makes of them."""
        if not (self._is_on and internals.is_any_autocast_on()):
            return func(*args, **kwargs)
        with _CastWatch(self):
            return func(*args, **kwargs)

    def note_cast(self, source: Tensor, cast: Tensor) -> None:
        with internals.without_torch_functions():
            if self._is_on and isinstance(weight := self._substitute(source), SavedWeight):
                self._casts.append(_Cast(weight, cast))

    def _remove_hooks(self) -> None:
        """Remove our hooks from torch's stack. After a KeyboardInterrupt they may not be on top."""
        later = []
        while (hooks := internals.saved_tensor_hooks()) is not None:
            internals.pop_saved_tensor_hooks()
            if hooks[0] is self:
                break
            later.append(hooks)
        else:  # the enclosing context has ended, and popped our hooks in place of its own
            later = [hooks for hooks in later if hooks != self.others]
        for hooks in reversed(later):
            internals.push_saved_tensor_hooks(*hooks)

    def _substitute(self, tensor: Any) -> Any:
        holder = tensor.holder if issubclass(type(tensor), Unsharded) else None
        found = copies.marked(tensor) if holder is None else holder.copy_for(tensor)
        if found is None:
            return None
        if isinstance(found, _Cast):
            return None if _write_count(tensor) else _CastView(found, Window.of(tensor))
        if found.is_assigned and holder is None:
            return None
        if self.others is not None and found.holder not in self._units:
            return None
        return SavedWeight(found, tensor)

    def __call__(self, tensor: Tensor) -> Any:
        """The pack hook."""
        if torch.compiler.is_dynamo_compiling():  # in torch 2.11, the compiler traces this hook
            return torch.compiler.disable(self.__call__)(tensor)
        with internals.without_torch_functions():
            if (weight := self._substitute(tensor)) is not None:
                return weight
            if self.others is None:
                if FunctionWatch.current is not None:
                    FunctionWatch.current.note_saved(tensor, id(self._call))
                return Tensor.detach(tensor), _write_count(tensor)
        return self.others[0](tensor), None

    def _unpack(self, packed: Any) -> Tensor:
        if type(packed) is not tuple:
            with internals.without_torch_functions():
                return packed.values()
        # A checkpoint inside the call may be about to recompute, and needs the module unsharded.
        self._call.resume()
        tensor, writes = packed
        if self.others is not None:
            return self.others[1](tensor)
        # With hooks in place, autograd leaves the check for in-place writes to them.
        count = _write_count if type(tensor) is Tensor else internals.write_count
        if count(tensor) != writes:
            _raise_modified(f"a {tensor.dtype} tensor of shape {list(tensor.shape)}")
        return tensor


class SavedWeight:
    """What is saved in place of a gathered weight: where it lies, and its count of writes."""

    __slots__ = (
        "_call",
        "_counted",
        "_device",
        "_dtype",
        "_parameter",
        "_place",
        "_writes",
        "store",
    )

    def __init__(self, copy: WholeCopy, tensor: Tensor) -> None:
        self._call, self.store, self._dtype = copy.holder.users[-1].call, copy.store, copy.dtype
        self._device = copy.buffer.device
        self._parameter: Sharded | None = None
        self._counted: list[Tensor] = []
        for plain, owner in copy.given:
            # Refer only to an unsharded parameter. Any other plain tensor would pin the memory.
            if issubclass(type(plain), Unsharded):
                self._counted += owner, plain
            elif not owner.is_inference():
                self._counted.append(owner)
            if plain is tensor:  # as in torch, a saved parameter follows assignments to its `.data`
                self._parameter = owner
        self._place = None if self._parameter is not None else copy.place_of(tensor)
        self._writes = sum(map(_write_count, self._counted))

    def values(self) -> Tensor:
        if sum(map(_write_count, self._counted)) != self._writes:
            _raise_modified(self.store.name)
        if (parameter := self._parameter) is None:
            assert self._place is not None
            return self._call.values_for_backward(
                self.store, self._place, self._dtype, self._device
            )
        dtype = self._dtype if self._dtype is not self.store.dtype else parameter._store.dtype
        return self._call.values_for_backward(
            parameter._store, parameter._window, dtype, self._device
        )


class _Cast:
    """A copy of a gathered weight in another dtype or on another device, to be made again later."""

    def __init__(self, source: SavedWeight, cast: Tensor) -> None:
        self._source, self._version, self._dtype = source, source.store.digest.version, cast.dtype
        self._cast: Tensor | None = internals.get_plain_data(cast)
        self._stride, self._device = cast.stride(), cast.device
        copies.mark(cast, lambda _: self)

    def retire(self) -> None:
        """Free the copy, unless the weight has changed since, so that it cannot be made again."""
        assert self._cast is not None
        copies.unmark(self._cast)
        if self._source.store.digest.version == self._version:
            self._cast = None

    def flat(self) -> Tensor:
        if (cast := self._cast) is None:
            # Recomputation repeats forward's writes, so compare with the version from before that.
            store = self._source.store
            earlier = Backward.outermost().versions if internals.in_backward() else {}
            if earlier.get(store, store.digest.version) != self._version:
                _raise_modified(store.name)
            source = self._source.values()
            cast = source.new_empty_strided(
                source.shape, self._stride, dtype=self._dtype, device=self._device
            )
            cast.copy_(source)
        return cast.as_strided((cast.numel(),), (1,))


class _CastView:
    def __init__(self, cast: _Cast, window: Window) -> None:
        self._cast, self._window = cast, window

    def values(self) -> Tensor:
        return layout.view_in(self._window, self._cast.flat())


class _CastWatch(internals.DispatchMode):
    """Finds autocast's copies, which `__torch_function__` never sees and may lack a `grad_fn`."""

    supports_higher_order_operators = True

    def __init__(self, saving: Saving) -> None:
        super().__init__()
        self._saving = saving

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is _TO_COPY and set(kwargs) <= {"dtype"} and result.dtype != args[0].dtype:
            self._saving.note_cast(args[0], result)
        return result


def _raise_modified(name: str) -> None:
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {name}. Change it after backward, or change a copy."
    )
