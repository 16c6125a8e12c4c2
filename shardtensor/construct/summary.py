"""`summary()`: where a model's parameters are."""

import io

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import Tensor, nn

from shardtensor.comm import world
from shardtensor.comm.trace import format_bytes, format_shape
from shardtensor.construct.adopt import kept_whole
from shardtensor.construct.arguments import require_module
from shardtensor.layout import count_below
from shardtensor.tensor.sharded_tensor import ShardedTensor

# A larger world shows its first and last ranks.
_MOST_COLUMNS = 8


def summary(module: nn.Module) -> str:
    """A table of the parameters' shapes, placements and bytes on each rank. Nothing is sent."""
    require_module(module, "summary")
    ranks = list(range(world.size()))
    if len(ranks) > _MOST_COLUMNS:
        ranks = ranks[: _MOST_COLUMNS - 1] + ranks[-1:]
    table = Table("parameter", "shape", "dtype", "placement", box=box.SIMPLE_HEAD, show_edge=False)
    for heading in ("whole", *(f"rank {rank}" for rank in ranks)):
        table.add_column(heading, justify="right")
    totals, count = [0] * (len(ranks) + 1), 0
    for name, parameter in module.named_parameters():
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
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def bytes_on_rank(tensor: Tensor, rank: int) -> int:
    if not isinstance(tensor, ShardedTensor):
        return tensor.nbytes
    store, window = tensor._store, tensor._window
    first, last = (count_below(window, cut) for cut in store.sharding.span(store.cuts, rank))
    return (last - first) * window.dtype.itemsize


def _placement(parameter: Tensor) -> str:
    if not isinstance(parameter, ShardedTensor):
        return "plain"
    if parameter._store in kept_whole:
        return "whole: a plain tensor shares its memory"
    return str(parameter._store.sharding) + ("" if parameter.is_materialized else ", lazy")
