"""Preserving tied tensors when `materialize(source, into=model)` fills another model.

Throughout, `values` are the source's tensors and `own` are the model's, both by name. A window is a
tensor's shape, strides and offset in its storage; see [Note: windows and cuts] in layout.py.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardtensor import internals, layout
from shardtensor.construct.adopt import left_whole
from shardtensor.errors import MismatchError, UnsupportedError
from shardtensor.layout import Window
from shardtensor.tensor import pages
from shardtensor.tensor.sharded_tensor import ShardedTensor

UNCHANGED = "Nothing has been changed."


class _Place(NamedTuple):
    """Where a tensor, or this rank's part of a DTensor, lies."""

    memory: Any
    window: Window


class SharedMemory:
    """New memory for windows that overlap. It is allocated at its first use."""

    def __init__(self, windows: list[Window]) -> None:
        self._start = min(window.offset for window in windows)
        self._numel = max(window.end for window in windows) - self._start
        self._values: Tensor | None = None

    def under(self, window: Window, device: Any) -> Tensor:
        if self._values is None:
            self._values = pages.populate(
                torch.empty(self._numel, dtype=window.dtype, device=device)
            )
        return layout.view_in(window, self._values, self._start)


def preserve(values: dict[str, Tensor], model: dict[str, Tensor]) -> dict[int, SharedMemory]:
    """Give the `model`'s tensors the ties of the source's `values`, or raise before any change.

    Returns, by `id`, the new memory for each tensor that overlaps another.
    """
    # Check even where this rank's shard is empty, so that all ranks raise.
    _refuse_parted(values, {name: tensor for name, tensor in model.items() if tensor.numel()})
    own = {name: tensor for name, tensor in model.items() if _place(tensor).window.numel}
    _check_ties(values, own)
    _tie_buffers(values, own)
    return _shared_memories(own)


def are_tied(first: Tensor, second: Tensor) -> bool:
    return first is second or (type(first) is type(second) and first.is_set_to(second))


def other_ties(name: str, other: str) -> MismatchError:
    return MismatchError(
        f"{name} is tied to {other} in the model, but not in that way in the source. Tie them in "
        f"both, or in neither. {UNCHANGED}"
    )


def _cannot_preserve(first: str, second: str) -> UnsupportedError:
    return UnsupportedError(
        f"{second} shares memory with {first}, and in another dtype or placement, or with an "
        "expanded view, that tie cannot be kept. Use one tensor, and take views of it in forward. "
        f"{UNCHANGED}"
    )


def _refuse_parted(values: dict[str, Tensor], own: dict[str, Tensor]) -> None:
    """Raise if the model's `own` parameters lack a tie that the source's `values` have."""
    for first, second in _overlapping({name: values[name] for name in own}):
        # One object in the source may be two on purpose, as in two pipeline stages. Buffers are
        # tied again by `_tie_buffers`.
        is_trained = any(isinstance(own[name], nn.Parameter) for name in (first, second))
        is_apart = _place(own[first]).memory is not _place(own[second]).memory
        if is_apart and is_trained and values[first] is not values[second]:
            raise MismatchError(
                f"{second} shares memory with {first} in the source, but not in the model, so they "
                "would be trained apart. FSDP2, tensor parallelism and to_empty() keep only ties "
                "that are one Parameter: use one, and take views of it in forward. "
                f"{UNCHANGED}"
            )


def _check_ties(values: dict[str, Tensor], own: dict[str, Tensor]) -> None:
    """Raise if the model has a tie that the source lacks, or that cannot be preserved."""
    for first, second in _overlapping(own):
        if not _can_share(own[first], own[second], values[first], values[second]):
            raise _cannot_preserve(first, second)
        if _relation(own[first], own[second]) != _relation(values[first], values[second]):
            raise other_ties(second, first)


def _tie_buffers(values: dict[str, Tensor], own: dict[str, Tensor]) -> None:
    """Make buffers that `to_empty()` has separated share memory again, unless they are cast."""
    buffers = {
        name: values[name]
        for name, tensor in own.items()
        if type(tensor) is Tensor and tensor.dtype is values[name].dtype
    }
    parted = [
        [(own[name], _place(values[name]).window) for name in names]
        for names in _clusters(buffers)
        if _are_parted(names, values, own)
    ]
    for pairs in parted:
        shared = SharedMemory([window for _, window in pairs])
        for tensor, window in pairs:
            with internals.outside_user_modes():
                internals.give_memory(tensor, shared.under(window, tensor.device))


def _are_parted(names: list[str], values: dict[str, Tensor], own: dict[str, Tensor]) -> bool:
    """Whether buffers that the source ties are separate here. Raises if they must stay so."""
    if len({own[name].untyped_storage() for name in names}) == 1:
        return False
    if len({id(values[name]) for name in names}) == 1:  # may be two on purpose, as in two stages
        return False
    is_alike = len({(own[name].device, own[name].dtype) for name in names}) == 1
    if not is_alike or not all(_place(values[name]).window.nested for name in names):
        raise _cannot_preserve(*names[:2])
    return True


def _shared_memories(own: dict[str, Tensor]) -> dict[int, SharedMemory]:
    """The new memory for each tensor that overlaps another, by the tensor's `id`."""
    tied = {name for pair in _overlapping(own) for name in pair}
    memories: dict[int, SharedMemory] = {}
    for names in _clusters({name: tensor for name, tensor in own.items() if name in tied}):
        shared = SharedMemory([_place(own[name]).window for name in names])
        memories.update((id(own[name]), shared) for name in names)
    return memories


def _place(tensor: Tensor) -> _Place:
    if isinstance(tensor, ShardedTensor):
        store = tensor._store
        return _Place(
            store.local.untyped_storage() if store in left_whole else store, tensor._window
        )
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return _Place(local.untyped_storage(), Window.of(local))


def _clusters(tensors: dict[str, Tensor]) -> list[list[str]]:
    """Groups of two or more tensors whose byte ranges in one storage overlap, by name."""
    places = {name: _place(tensor) for name, tensor in tensors.items()}
    spans = sorted(
        (
            id(memory),
            window.offset * window.dtype.itemsize,
            window.end * window.dtype.itemsize,
            name,
        )
        for name, (memory, window) in places.items()
    )
    clusters: list[list[str]] = []
    reach = (0, 0)
    for memory, start, stop, name in spans:
        if (memory, start) >= reach:
            clusters.append([])
        clusters[-1].append(name)
        reach = max(reach, (memory, stop))
    return [names for names in clusters if len(names) > 1]


def _overlapping(tensors: dict[str, Tensor]) -> Iterator[tuple[str, str]]:
    """The pairs that have an element in common."""
    for names in _clusters(tensors):
        for first, second in itertools.combinations(names, 2):
            one, other = _place(tensors[first]).window, _place(tensors[second]).window
            if one.overlaps(other) and not _interleave(one, other):
                yield first, second


def _interleave(one: Window, other: Window) -> bool:
    """Whether two windows keep to different columns of the same rows, as chunks of a weight do."""
    for period in {one.stride[d] for d in one.order} - {0} if one.dtype == other.dtype else ():
        first, second = (
            1 + sum((w.shape[d] - 1) * w.stride[d] for d in w.order if w.stride[d] % period)
            for w in (one, other)
        )
        if first <= (other.offset - one.offset) % period <= period - second:
            return True
    return False


def _relation(first: Tensor, second: Tensor) -> Any:
    """A description of how two tensors overlap, to compare with that of another pair."""
    (memory, one), (other_memory, other) = _place(first), _place(second)
    if memory is not other_memory:
        return None
    steps = [[(d, window.stride[d]) for d in window.order] for window in (one, other)]
    is_alike = one.offset == other.offset and steps[0] == steps[1] and one.shape == other.shape
    return "alike" if is_alike else (other.offset - one.offset, steps)


def _can_share(first: Tensor, second: Tensor, *sources: Tensor) -> bool:
    windows = [_place(tensor).window for tensor in (first, second)]
    if first.dtype != second.dtype or not all(window.nested for window in windows):
        return not first.is_meta  # existing memory is filled as it is
    if not any(isinstance(tensor, DTensor) for tensor in (first, second)):
        return True
    # DTensors must be the same view with the same placements, or a tie would cross ranks.
    layouts = [
        (t.device_mesh, t.placements) if isinstance(t, DTensor) else None for t in (first, second)
    ]
    return layouts[0] == layouts[1] and _relation(*sources) == "alike"
