"""Freeing the gathered weights that an autograd function keeps on its `ctx`.

[Note: views on a context]
A kernel's function may keep a view of its weight as an attribute, where no saved-tensor hook sees
it. So if a unit's memory is still in use when its forward ends, that call's nodes are searched.
Each such view lets go of the memory, and gets it back while its node runs. In between it stands for
the sharded weight, so that reading it is right, and never touches freed memory.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from shardtensor import internals
from shardtensor.layout import Window
from shardtensor.tensor.base import FromShards, Unsharded, refuse_memory, sharded
from shardtensor.tensor.operands import replace
from shardtensor.training import copies
from shardtensor.training.autograd.link import link
from shardtensor.training.autograd.saved import Weight
from shardtensor.training.copies import WholeCopy

_DEPTH = 3
_RECORD = "_shardtensor_view"


class ReleasedView(Tensor):
    """A view that has no memory until backward needs it. Its storage is empty."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.untyped_storage:
            with internals.without_subclass_functions():
                return func(*args)
        args, kwargs = replace(ReleasedView, lambda v: vars(v)[_RECORD].shards, args, kwargs or {})
        if func is Tensor.data_ptr:
            refuse_memory(args[0], "data_ptr()")
        return func(*args, **kwargs)


class _Record:
    """Holds no reference to the view, whose attribute it is."""

    def __init__(self, view: Tensor, copy: WholeCopy) -> None:
        self._weight = Weight(copy, view)
        self._class = Tensor if isinstance(view, FromShards) else type(view)
        self.shards = sharded(copy.store, Window(*copy.place_of(view)))
        # Keeps the view's history, for a backward that is differentiated again.
        self._anchor = view.new_empty_strided(view.shape, [0] * view.dim())
        if view.requires_grad:
            link([self._anchor], [view])

    def release(self, view: Tensor) -> None:
        with internals.without_torch_functions():
            internals.swap_implementations(view, self._anchor.detach().new_empty(0))
            view.__class__ = ReleasedView

    def restore(self, view: Tensor) -> None:
        with internals.without_torch_functions():
            values = internals.get_plain_data(self._weight.values())
            if self._anchor.requires_grad and torch.is_grad_enabled():
                link([values], [self._anchor])
            view.__class__ = self._class
            internals.swap_implementations(view, values)


def release(unit: Any, outputs: Sequence[Tensor], first: int) -> None:
    """For the nodes from position `first` on that lead to `outputs`. The unit is still in use."""
    with internals.without_torch_functions():
        returned = set(map(id, outputs))
        for node in _functions(outputs, first):
            views: list[Tensor] = []
            kept = {id(value): value for value in _attributes(vars(node), _DEPTH)}.values()
            for view in (value for value in kept if isinstance(value, Tensor)):
                if isinstance(view, Unsharded) or id(view) in returned:
                    continue
                copy = None if isinstance(view, ReleasedView) else copies.marked(view)
                if isinstance(copy, WholeCopy) and copy.unit is unit and not copy.is_assigned:
                    if any(_points_into(value, view) for value in kept):
                        continue  # a kernel is going to use that address
                    vars(view)[_RECORD] = _Record(view, copy)
                    vars(view)[_RECORD].release(view)
                if isinstance(view, ReleasedView):
                    views.append(view)
            if views:
                node.register_prehook(_for_each(views, _Record.restore))
                node.register_hook(_for_each(views, _Record.release))


def _for_each(views: list[Tensor], action: Callable[[_Record, Tensor], None]) -> Any:
    def hook(*_: object) -> None:
        for view in views:
            action(vars(view)[_RECORD], view)

    return hook


def _functions(outputs: Sequence[Tensor], first: int) -> Iterator[Any]:
    nodes: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while nodes:
        if (node := nodes.pop()) not in seen and internals.graph_position(node) >= first:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if isinstance(node, BackwardCFunction):
                yield node


def _points_into(value: Any, view: Tensor) -> bool:
    address = value.value if isinstance(value, ctypes.c_void_p) else value
    memory = view.untyped_storage()
    return isinstance(address, int) and 0 <= address - memory.data_ptr() < memory.nbytes()


def _attributes(value: Any, depth: int) -> Iterator[Any]:
    """What is in a context's own containers. Other objects may be anyone's."""
    if not isinstance(value, dict | list | tuple):
        yield value
    elif depth:
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _attributes(entry, depth - 1)
