"""`summary()`: where a model's parameters are."""

import io
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import Tensor, nn

from shardtensor import internals
from shardtensor.comm import world
from shardtensor.comm.trace import format_bytes, format_shape
from shardtensor.comm.transport import Traffic
from shardtensor.construct.adopt import left_whole
from shardtensor.construct.arguments import require_module
from shardtensor.construct.whole_tensors import Findings
from shardtensor.layout import count_below
from shardtensor.tensor import quantised
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.tensor.storage import Role
from shardtensor.training.unit import UNIT, Unit

# A larger world shows only its first ranks and its last.
_MOST_COLUMNS = 8


def summary(module: nn.Module) -> str:
    """A table of the parameters' shapes, placements and bytes on each rank. Nothing is sent.

    For a wrapped model, a few lines on its units, memory and traffic come first.
    """
    require_module(module, "summary")
    ranks = list(range(world.size()))
    if len(ranks) > _MOST_COLUMNS:
        ranks = ranks[: _MOST_COLUMNS - 1] + ranks[-1:]
    table = Table("parameter", "shape", "dtype", "placement", box=box.SIMPLE_HEAD, show_edge=False)
    for heading in ("whole", *(f"rank {rank}" for rank in ranks)):
        table.add_column(heading, justify="right")
    named = quantised.named_tensors(module, with_own=True)
    totals, count = [0] * (len(ranks) + 1), 0
    for name, parameter in named:
        if nn.parameter.is_lazy(parameter):
            table.add_row(Text(name), "not known yet")
            continue
        sizes = [parameter.nbytes, *(bytes_on_rank(parameter, rank) for rank in ranks)]
        totals = [total + size for total, size in zip(totals, sizes, strict=True)]
        count += parameter.numel()
        facts = format_shape(parameter.shape), str(parameter.dtype).removeprefix("torch.")
        table.add_row(Text(name), *facts, _placement(parameter), *map(format_bytes, sizes))
    table.add_row("total", f"{count:,}", "", "", *map(format_bytes, totals))
    console = Console(file=io.StringIO(), width=1000, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(table)
    lines = [line.rstrip() for line in capture.get().splitlines()]
    return "\n".join([*_overview(module, named), *lines])


def _overview(module: nn.Module, named: list[tuple[str, Tensor]]) -> list[str]:
    wrapped = (vars(submodule).get(UNIT) for submodule in module.modules())
    units = [unit for unit in wrapped if unit is not None and unit.plan().parameters]
    if not units:
        return []
    largest, rank = max(units, key=_gathered_bytes), world.rank()
    tensors = [tensor for _, tensor in named if not nn.parameter.is_lazy(tensor)]
    gradients = [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    held = _held_bytes(tensors), _held_bytes(gradients)
    kept = [u.plan().layout.nbytes for u in units if u.memory.is_chosen and u.memory.gathered]
    found = Findings()
    found.add_model(module)
    whole = found.lines(found.names)
    found.add_process()
    whole = found.lines(found.names) if found.is_much(found.names) else whole
    return [
        f"Units: {len(units)}. The largest is {largest.name}, with "
        f"{format_bytes(_gathered_bytes(largest))} when gathered.",
        f"Rank {rank} holds {format_bytes(held[0])} of parameters and {format_bytes(held[1])} of "
        f"gradients{' in host memory' * any(unit.offload for unit in units)}, and "
        f"{format_bytes(sum(kept))} in {len(kept)} kept units.",
        *(whole or ["Nothing has stayed whole."]),
        f"It sent {format_bytes(Traffic.last_step)} in the last step, and "
        f"{format_bytes(Traffic.since_step)} since, for all its models.",
        "",
    ]


def _gathered_bytes(unit: Unit) -> int:
    return sum(s.numel * at.dtype.itemsize for s, at in unit.plan().layout.bucket_of.items())


def _held_bytes(tensors: Iterable[Tensor]) -> int:
    """The bytes that the tensors take on this rank now. Shared memory counts once."""
    sizes: dict[Any, int] = {}
    for tensor in tensors:
        if isinstance(tensor, ShardedTensor):
            (store := tensor._store).settle()
            parts = store.own_buffer, store.whole, store.private and store.private.values
            sizes[tensor._store] = sum(part.nbytes for part in parts if part is not None)
        elif internals.is_plain(tensor):
            sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        else:
            sizes[id(tensor)] = tensor.nbytes
    return sum(sizes.values())


def bytes_on_rank(tensor: Tensor, rank: int) -> int:
    if not isinstance(tensor, ShardedTensor) or tensor._store.role is Role.OWN_GRADIENT:
        return tensor.nbytes
    store, window = tensor._store, tensor._window
    if window.spans(store.numel, store.dtype):  # count the storage, since gaps take memory too
        return len(range(*store.sharding.span(store.cuts, rank))) * store.dtype.itemsize
    first, last = (count_below(window, cut) for cut in store.sharding.span(store.cuts, rank))
    return (last - first) * window.dtype.itemsize


def _placement(parameter: Tensor) -> str:
    if not isinstance(parameter, ShardedTensor):
        return "plain"
    if parameter._store in left_whole:
        return "whole: a plain tensor shares its memory"
    return str(parameter._store.sharding) + ("" if parameter.is_materialized else ", lazy")
