"""`materialize()`: giving a lazy model its values, or giving them to its twin in any layout."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardtensor import internals, layout
from shardtensor.construct.adopt import kept_whole
from shardtensor.construct.arguments import stages_of
from shardtensor.construct.filling import fill
from shardtensor.construct.names import named_tensors
from shardtensor.construct.placements import local_boxes, reshard_fsdp
from shardtensor.deferred import evaluate
from shardtensor.errors import MismatchError, UnsupportedError, UsageError
from shardtensor.layout import Box, Window
from shardtensor.tensor import digest, pages, transfer
from shardtensor.tensor.base import behind
from shardtensor.tensor.sharded_tensor import ShardedTensor

T = TypeVar("T", nn.Module, Tensor)
M = TypeVar("M", bound=nn.Module | Sequence[nn.Module])

_UNCHANGED = "Nothing has been changed."


class _Target(NamedTuple):
    name: str
    tensor: Any
    # Each box of the whole that this rank holds, with its place in the local tensor or storage.
    boxes: Sequence[tuple[Box, Any]]


class _Place(NamedTuple):
    """Where a tensor, or this rank's part of a DTensor, lies."""

    memory: Any
    window: Window


@overload
def materialize(source: T, *, into: None = None) -> T: ...
@overload
def materialize(source: nn.Module, *, into: M) -> M: ...
@overload
def materialize(*, module_or_tensor: T) -> T: ...
def materialize(source: Any = None, *, into: Any = None, module_or_tensor: Any = None) -> Any:
    """Allocate and fill what `init(lazy=True)` put off. Nothing is sent between the ranks.

    With `into`, the lazy model stays as it is, and its values go to that model, or list of pipeline
    stages, which is returned. It may be on the meta device, and have DTensors in any layout.
    Tensors pair by name. Only what `source` has already filled is fetched from the other ranks,
    and then all of them must call this. `module_or_tensor` is another name for `source`.
    """
    source = module_or_tensor if source is None else source
    if not isinstance(source, nn.Module if into is not None else nn.Module | Tensor):
        wanted = "a module" + " or a tensor" * (into is None)
        raise UsageError(f"materialize() takes {wanted}, not {type(source).__name__}.")
    if into is not None:
        _fill_stages(source, stages_of(into, "into"))
        return into
    tensors = map(behind, source.parameters()) if isinstance(source, nn.Module) else [source]
    stores = dict.fromkeys(tensor._store for tensor in tensors if isinstance(tensor, ShardedTensor))
    fill([store for store in stores if store.sharding.index is not None])
    return source


def _fill_stages(source: nn.Module, stages: list[nn.Module]) -> None:
    sharded_by_fsdp = reshard_fsdp(stages)
    values = {name: behind(tensor) for name, tensor in named_tensors(source)}
    with torch.no_grad():
        targets = _pair(values, stages)
        every = [target for group in targets.values() for target in group]
        own = {target.name: target.tensor for target in every if _place(target.tensor).window.numel}
        # Also on a rank whose part is empty, so that all ranks raise.
        _refuse_parted(values, {t.name: t.tensor for t in every if t.tensor.numel()})
        _check_ties(values, own)
        _tie_buffers(values, own)
        memories = _shared_memories(own)
    mesh = next((t.tensor.device_mesh for t in every if isinstance(t.tensor, DTensor)), None)
    offloaded = {id(p) for module in sharded_by_fsdp for p in internals.offloaded_by_fsdp(module)}

    # In the source's order, which is the same on ranks that hold different stages.
    for tensor in {id(tensor): tensor for tensor in values.values()}.values():
        outputs = []
        for target in targets.get(id(tensor), ()):
            on = target.tensor.device_mesh if isinstance(target.tensor, DTensor) else mesh
            device = on.device_type if on else tensor.device
            device = "cpu" if id(target.tensor) in offloaded else device
            outputs += _outputs(target, device, tensor, memories.get(id(target.tensor)))
        _copy_boxes(tensor, outputs)


def _pair(values: dict[str, Tensor], stages: list[nn.Module]) -> dict[int, list[_Target]]:
    """The targets of each of the source's tensors, by its `id`. Whatever is wrong raises here."""
    targets: dict[int, list[_Target]] = {}
    seen: dict[int, str] = {}
    for name, tensor in (pair for stage in stages for pair in named_tensors(stage)):
        tensor, value = behind(tensor), values.get(name)
        if value is None:
            raise MismatchError(
                f"{name} has no counterpart in the source. Build both from the same code, and keep "
                f"the names of the layers in a pipeline stage, as a ModuleDict does. {_UNCHANGED}"
            )
        if tensor is value or (nn.parameter.is_lazy(tensor) and nn.parameter.is_lazy(value)):
            continue
        _check(name, tensor, value)
        if id(tensor) not in seen:
            targets.setdefault(id(value), []).append(_Target(name, tensor, _boxes(name, tensor)))
        elif not _are_tied(value, values[seen[id(tensor)]]):
            raise _other_ties(name, seen[id(tensor)])
        seen.setdefault(id(tensor), name)
    return targets


def _check(name: str, tensor: Tensor, value: Tensor) -> None:
    shapes = ["none yet" if nn.parameter.is_lazy(t) else tuple(t.shape) for t in (tensor, value)]
    if shapes[0] != shapes[1]:
        raise MismatchError(
            f"{name} has shape {shapes[0]} in the model and {shapes[1]} in the source. Build both "
            f"from the same code; a rank's own part of a tensor must be a DTensor. {_UNCHANGED}"
        )
    if value.is_meta:
        raise UsageError(
            f"The source's {name} is on the meta device, and has no values. Build the source under "
            f"shardtensor.init(lazy=True) instead. {_UNCHANGED}"
        )
    if isinstance(value, ShardedTensor) and value._store.is_materialized:
        value._store.sharding.require_member(name)
    for side in (value, tensor.to_local() if isinstance(tensor, DTensor) else tensor):
        is_known = isinstance(side, ShardedTensor) or internals.is_plain(side)
        if not is_known or side.layout != torch.strided:
            raise UnsupportedError(
                f"{name} is a {type(side).__name__} with layout {side.layout}. Values can go from "
                f"plain and sharded tensors to those and to DTensors only. {_UNCHANGED}"
            )


def _are_tied(first: Tensor, second: Tensor) -> bool:
    return first is second or (type(first) is type(second) and first.is_set_to(second))


def _other_ties(name: str, other: str) -> MismatchError:
    return MismatchError(
        f"{name} is tied to {other} in the model, but not in that way in the source. Tie them in "
        f"both, or in neither. {_UNCHANGED}"
    )


def _cannot_keep(first: str, second: str) -> UnsupportedError:
    return UnsupportedError(
        f"{second} shares memory with {first}, and in another dtype or placement, or with an "
        "expanded view, that tie cannot be kept. Use one tensor, and take views of it in forward. "
        f"{_UNCHANGED}"
    )


class _SharedMemory:
    """What takes the place of the meta memory under tensors that overlap."""

    def __init__(self, windows: list[Window]) -> None:
        self._start = min(window.offset for window in windows)
        self._numel = max(window.end for window in windows) - self._start
        self._values: Tensor | None = None

    def under(self, local: Tensor, device: Any) -> Tensor:
        if self._values is None:
            self._values = pages.populate(local.new_empty(self._numel, device=device))
        return layout.lay(Window.of(local), self._values, self._start)


def _refuse_parted(values: dict[str, Tensor], own: dict[str, Tensor]) -> None:
    """Raise if the model's `own` parameters lack a tie that the source's `values` have."""
    for first, second in _overlapping({name: values[name] for name in own}):
        # One object in the source may be two by intent, as in two stages. Buffers can be tied anew.
        is_trained = any(isinstance(own[name], nn.Parameter) for name in (first, second))
        is_apart = _place(own[first]).memory is not _place(own[second]).memory
        if is_apart and is_trained and values[first] is not values[second]:
            raise MismatchError(
                f"{second} shares memory with {first} in the source, but not in the model, so they "
                "would be trained apart. FSDP2, tensor parallelism and to_empty() keep only ties "
                "that are one Parameter: use one, and take views of it in forward. "
                f"{_UNCHANGED}"
            )


def _check_ties(values: dict[str, Tensor], own: dict[str, Tensor]) -> None:
    """Raise if the model has a tie that the source lacks, or that cannot be kept."""
    for first, second in _overlapping(own):
        if not _can_share(own[first], own[second], values[first], values[second]):
            raise _cannot_keep(first, second)
        if _relation(own[first], own[second]) != _relation(values[first], values[second]):
            raise _other_ties(second, first)


def _tie_buffers(values: dict[str, Tensor], own: dict[str, Tensor]) -> None:
    """Put the buffers that `to_empty()` has parted back on one memory, unless they are cast."""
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
        start = min(window.offset for _, window in pairs)
        memory = pairs[0][0].new_empty(max(window.end for _, window in pairs) - start)
        for tensor, window in pairs:
            internals.give_memory(tensor, layout.lay(window, memory, start))


def _are_parted(names: list[str], values: dict[str, Tensor], own: dict[str, Tensor]) -> bool:
    """Whether buffers that share memory in the source do not here. Raises if they cannot."""
    if len({own[name].untyped_storage() for name in names}) == 1:
        return False
    if len({id(values[name]) for name in names}) == 1:  # may be two by intent, as in two stages
        return False
    is_alike = len({(own[name].device, own[name].dtype) for name in names}) == 1
    if not is_alike or not all(_place(values[name]).window.nested for name in names):
        raise _cannot_keep(*names[:2])
    return True


def _shared_memories(own: dict[str, Tensor]) -> dict[int, _SharedMemory]:
    """By the `id` of each tensor that overlaps another."""
    tied = {name for pair in _overlapping(own) for name in pair}
    memories: dict[int, _SharedMemory] = {}
    for names in _clusters({name: tensor for name, tensor in own.items() if name in tied}):
        shared = _SharedMemory([_place(own[name]).window for name in names])
        memories.update((id(own[name]), shared) for name in names)
    return memories


def _place(tensor: Tensor) -> _Place:
    if isinstance(tensor, ShardedTensor):
        store = tensor._store
        return _Place(
            store.local.untyped_storage() if store in kept_whole else store, tensor._window
        )
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return _Place(local.untyped_storage(), Window.of(local))


def _clusters(tensors: dict[str, Tensor]) -> list[list[str]]:
    """The names in each run of two or more tensors whose spans meet in one memory."""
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
    """Equal for pairs of tensors in which the same elements coincide."""
    (memory, one), (other_memory, other) = _place(first), _place(second)
    if memory is not other_memory:
        return None
    steps = [[(d, window.stride[d]) for d in window.order] for window in (one, other)]
    is_alike = one.offset == other.offset and steps[0] == steps[1] and one.shape == other.shape
    return "alike" if is_alike else (other.offset - one.offset, steps)


def _can_share(first: Tensor, second: Tensor, *sources: Tensor) -> bool:
    windows = [_place(tensor).window for tensor in (first, second)]
    if first.dtype != second.dtype or not all(window.nested for window in windows):
        return not first.is_meta  # memory that exists is kept as it is
    if not any(isinstance(tensor, DTensor) for tensor in (first, second)):
        return True
    # Otherwise one rank's element would be tied to another rank's.
    layouts = [
        (t.device_mesh, t.placements) if isinstance(t, DTensor) else None for t in (first, second)
    ]
    return layouts[0] == layouts[1] and _relation(*sources) == "alike"


def _boxes(name: str, tensor: Tensor) -> Sequence[tuple[Box, Any]]:
    if isinstance(tensor, DTensor):
        return local_boxes(name, tensor)
    if not isinstance(tensor, ShardedTensor):
        everything = tuple(slice(0, size) for size in tensor.shape)
        return [(everything, everything)]
    if tensor._store.cuts_for(tensor._window) is None:
        raise UnsupportedError(f"{name} cannot be filled inside gathered(). {_UNCHANGED}")
    return tensor._store.pieces(tensor._window)


def _outputs(
    target: _Target, device: Any, source: Tensor, shared: _SharedMemory | None
) -> list[tuple[Box, Tensor]]:
    """Give a target memory if it has none. Returns each of its boxes with where it goes."""
    name, tensor, boxes = target
    with internals.outside_user_modes():
        if isinstance(tensor, ShardedTensor):
            origin = source._store.digest.value if isinstance(source, ShardedTensor) else 0
            change = hash((digest.of_text(name), origin))
            tensor._store.record("materialize()", tensor._window, change, replaces=True)
            tensor._store.materialize()
            return [(box, tensor._store.view(piece)) for box, piece in boxes]
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        if local.is_meta:
            local = (
                shared.under(local, device)
                if shared
                else pages.populate(torch.empty_like(local, device=device))
            )
            internals.give_memory(tensor, local)
        return [(box, local.detach()[place]) for box, place in boxes]


def _copy_boxes(source: Tensor, outputs: list[tuple[Box, Tensor]]) -> None:
    with internals.outside_user_modes():
        if not isinstance(source, ShardedTensor):
            for box, out in outputs:
                out.copy_(source[box])
            return
        store, windows = source._store, [source._window.select(box) for box, _ in outputs]
        if not store.is_materialized:
            for window, (_, out) in zip(windows, outputs, strict=True):
                evaluate.fill_window(store.contents, window, out)
        elif windows or store.sharding.index is not None:
            # A rank that wants nothing of it still has a part that others may want.
            wanted = windows or [Window.flat(0, 0, store.dtype)]
            buffer, start = transfer.fetch(store, wanted, "materialize()", explicit=True)
            for window, (_, out) in zip(windows, outputs, strict=True):
                out.copy_(layout.lay(window, buffer, start))
