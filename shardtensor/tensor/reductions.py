"""How to compute each reduction from partial results. Nothing here knows of ranks."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shardtensor import layout
from shardtensor.internals import Kwargs
from shardtensor.layout import Box, Window

Dims = tuple[int, ...]
# A partial result, such as (count, mean, sum of squared deviations), in the shape of the result.
Summary = tuple[Tensor, ...]


class Reduction(NamedTuple):
    summarise: Callable[[Tensor, Box], Summary]
    merge: Callable[[Summary, Summary], Summary]
    finish: Callable[[Summary], Summary] = lambda summary: summary


def reduction_for(name: str, arguments: Kwargs, window: Window, dims: Dims) -> Reduction | None:
    """How to compute a reduction from its parts, or None if the fallback should."""
    dtype = arguments.get("dtype") or window.dtype
    if dtype.is_complex or window.dtype.is_complex:
        return None
    count = math.prod(window.shape[d] for d in dims)
    # Half-precision partial results would be rounded twice.
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else None

    def simple(partial: Callable[[Tensor], Tensor], merge: Callable[..., Tensor]) -> Reduction:
        return Reduction(lambda x, _: (partial(x),), lambda a, b: (merge(a[0], b[0]),))

    if name in ("sum", "nansum", "mean"):
        add = torch.nansum if name == "nansum" else torch.sum
        total = simple(lambda x: add(x.to(dtype), dims, True, dtype=wide), torch.add)
        return total._replace(finish=lambda s: (s[0] / count,)) if name == "mean" else total
    if name == "count_nonzero":
        return simple(lambda x: (x != 0).sum(dims, True), torch.add)
    if name in ("any", "all"):
        merge = torch.logical_or if name == "any" else torch.logical_and
        return simple(lambda x: getattr(x, name)(dims, True).bool(), merge)
    if name == "aminmax":
        return Reduction(
            lambda x, _: (x.amin(dims, True), x.amax(dims, True)),
            lambda a, b: (torch.minimum(a[0], b[0]), torch.maximum(a[1], b[1])),
        )
    if name.endswith(("max", "min")):
        side = name[-3:]
        if name.startswith("arg") or (name == side and "dim" in arguments):
            return _extreme_with_index(side, window, dims, index_only=name != side)
        return simple(lambda x: getattr(x, f"a{side}")(dims, True), getattr(torch, f"{side}imum"))
    if wide is None:
        return None
    if name.endswith("norm"):
        order = arguments.get("ord", arguments.get("p"))
        order = 2 if order is None else order
        norm = functools.partial(torch.linalg.vector_norm, ord=order)
        pair = torch.add if order == 0 else lambda a, b: norm(torch.stack([a, b]), dim=0)
        return simple(lambda x: norm(x, dim=dims, keepdim=True, dtype=wide), pair)
    correction = 1 if arguments["correction"] is None else arguments["correction"]
    return _variance(name, dims, wide, count - correction) if count > correction else None


def depends_on_order(name: str) -> bool:
    """Whether the last bits of a reduction of floats depend on how its terms are grouped."""
    return name in ("sum", "nansum", "mean") or name.startswith(("var", "std")) or "norm" in name


def _extreme_with_index(side: str, window: Window, dims: Dims, index_only: bool) -> Reduction:
    steps = layout.dense_strides(window.shape, range(len(window.shape)))

    def summarise(x: Tensor, box: Box) -> Summary:
        if len(dims) == 1:
            values, index = getattr(x, side)(dims[0], True)
            return values, index + box[dims[0]].start
        flat = int(getattr(x, f"arg{side}")())
        position = 0
        for d in reversed(range(x.dim())):
            flat, along = divmod(flat, x.shape[d])
            position += (box[d].start + along) * steps[d]
        values = getattr(x, f"a{side}")(dims, True)
        return values, torch.full_like(values, position, dtype=torch.int64)

    def merge(a: Summary, b: Summary) -> Summary:
        beats = (b[0] > a[0] if side == "max" else b[0] < a[0]) | (b[0].isnan() & ~a[0].isnan())
        ties = (b[0] == a[0]) | (b[0].isnan() & a[0].isnan())
        wins = beats | (ties & (b[1] < a[1]))
        return torch.where(wins, b[0], a[0]), torch.where(wins, b[1], a[1])

    return Reduction(summarise, merge, lambda summary: summary[index_only:])


def _variance(name: str, dims: Dims, dtype: torch.dtype, freedom: float) -> Reduction:
    """Variances, merged by the pairwise formula of Chan, Golub and LeVeque."""

    def summarise(x: Tensor, _: Box) -> Summary:
        variance, mean = torch.var_mean(x.to(dtype), dims, correction=0, keepdim=True)
        count = torch.full_like(mean, x.numel() // mean.numel(), dtype=torch.float64)
        return count, mean, variance * count

    def merge(a: Summary, b: Summary) -> Summary:
        count, gap = a[0] + b[0], b[1] - a[1]
        mean = (a[0] * a[1] + b[0] * b[1]) / count
        return count, mean, a[2] + b[2] + gap * gap * a[0] * b[0] / count

    def finish(summary: Summary) -> Summary:
        variance = summary[2] / freedom
        spread = variance.sqrt() if name.startswith("std") else variance
        return (spread, summary[1]) if name.endswith("mean") else (spread,)

    return Reduction(summarise, merge, finish)
