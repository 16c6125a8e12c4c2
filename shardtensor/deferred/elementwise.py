"""Running an elementwise operator on part of a tensor, with the same bits as on the whole tensor.

[Note: the vector tail]
A CPU kernel merges what dimensions it can, and runs a vectorised loop along each innermost row. It
does the last few elements of a row, the tail, in a scalar loop, which may round differently. A
shard may end in the middle of a row. So its last elements are computed again with padding, each at
the position in a vector that it has in the whole tensor.

A `Window` is a tensor's shape, strides and offset: see [Note: windows and cuts] in `layout.py`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.deferred.writes import Part
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.layout import Window

# A multiple of the number of elements that any kernel handles in one iteration of its vector loop.
_VECTOR = 128

# fmt: off
_EXACT = {
    "abs", "add", "clamp", "clamp_max", "clamp_min", "copy", "div", "eq", "fill", "ge", "gt", "le",
    "lt", "masked_fill", "mul", "ne", "neg", "sub", "where", "zero",
}
# fmt: on


def run(op: Op, args: Args, kwargs: Kwargs, result: Window, first: int, last: int) -> list[Tensor]:
    """Run `op` for the elements `first:last` of its result, counted in memory order.

    Arguments that have dimensions are given as `Part`. Returns the pieces of the result, in order.
    """
    parts = [value for value in (*args, *kwargs.values()) if isinstance(value, Part)]
    merged, *windows = _merge_dimensions(result, *[part.window for part in parts])
    has_vectors = bool(merged.shape) and all(w.stride[-1] < 2 for w in (merged, *windows))
    results = []
    for box, _ in layout.pieces_of_run(merged, first, last):
        tensors = {
            part: _view_of(window, box, part) for part, window in zip(parts, windows, strict=True)
        }
        own_args = tuple(tensors[a] if isinstance(a, Part) else a for a in args)
        own_kwargs = {k: tensors[v] if isinstance(v, Part) else v for k, v in kwargs.items()}
        row = (box[-1].start, box[-1].stop, merged.shape[-1]) if has_vectors else (0, 0, 0)
        if has_other_tail(*row) and may_round(op, next(iter(tensors.values())), kwargs):
            results.append(with_tail_of_whole(op, own_args, own_kwargs, *row))
        else:
            results.append(op(*own_args, **own_kwargs))
    return results


def joined(pieces: list[Tensor]) -> Tensor:
    flat = [piece if piece.dim() == 1 else piece.reshape(-1) for piece in pieces]
    return flat[0] if len(flat) == 1 else torch.cat(flat)


def has_other_tail(first: int, last: int, length: int) -> bool:
    """Whether `first:last` of a row may have another scalar tail than the whole row has."""
    return first < last and bool(first % _VECTOR or (last % _VECTOR and last != length))


def may_round(op: Op, operand: Tensor, options: Kwargs) -> bool:
    """Whether the vector and scalar loops may give different bits. Correctly rounded ops cannot."""
    is_exact = _is_exact(op) and options.keys() <= {"out"} and not operand.is_complex()
    return operand.is_cpu and not is_exact


def with_tail_of_whole(
    function: Callable[..., Tensor], args: Args, kwargs: Kwargs, first: int, last: int, length: int
) -> Tensor:
    """Call `function` on the columns `first:last` of rows of `length`, with the full rows' bits."""
    index, wanted, tail = _padding(first, last, length)

    def pad(value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.dim():
            return value
        if value.stride(-1) == 0:
            return value[..., :1].expand(*value.shape[:-1], len(index))
        return value.index_select(-1, index)

    padded = function(*map(pad, args), **{name: pad(value) for name, value in kwargs.items()})
    result = function(*args, **kwargs)
    result[..., tail] = padded[..., wanted]
    return result


@functools.lru_cache(maxsize=1024)
def _padding(first: int, last: int, length: int) -> tuple[Tensor, slice, slice]:
    """Indices that pad the tail to full vectors, and the tail's slice in those and in the part."""
    tail = max(first, last - _VECTOR)
    start, stop = tail // _VECTOR * _VECTOR, min(-(-last // _VECTOR) * _VECTOR, length)
    with internals.outside_user_modes():
        index = torch.arange(start - first, stop - first, device="cpu").clamp_(0, last - first - 1)
    return index, slice(tail - start, last - start), slice(tail - first, None)


@functools.lru_cache(maxsize=8192)
def _merge_dimensions(result: Window, *operands: Window) -> list[Window]:
    """The windows as a kernel iterates them: outermost dimension first, merged where all allow."""
    windows = [result, *(layout.expand(window, result.shape) for window in operands)]
    shape: list[int] = []
    dims: list[int] = []
    for d in result.order or range(len(result.shape))[:1]:
        if dims and all(w.stride[dims[-1]] == w.stride[d] * result.shape[d] for w in windows):
            shape[-1], dims[-1] = shape[-1] * result.shape[d], d
        else:
            shape, dims = [*shape, result.shape[d]], [*dims, d]
    return [Window(shape, [w.stride[d] for d in dims], w.offset, w.dtype) for w in windows]


def _view_of(window: Window, box: layout.Box, part: Part) -> Tensor:
    buffer = part.buffer
    if window.stride == (1,) and window.dtype is buffer.dtype and buffer.stride() == (1,):
        at, length = window.offset + box[0].start - part.start, box[0].stop - box[0].start
        return buffer if length == buffer.numel() else buffer.narrow(0, at, length)
    return layout.view_in(window.select(box), buffer, part.start)


@functools.cache
def _is_exact(op: Op) -> bool:
    return op.overloadpacket.__name__.removeprefix("_foreach_").rstrip("_") in _EXACT
