"""Running an elementwise operator on a part of a tensor, with the bits of the whole.

A CPU kernel handles the last few elements of a call in a scalar loop, which may round differently
from its vector loop. A shard ends at another place than the whole tensor, so its last elements are
computed again, each in the position that it has in a vector of the whole.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.dispatch import Args, Kwargs
from shardtensor.internals import Op
from shardtensor.ops.operands import name_of, tensors_in

# A multiple of the elements that any kernel takes in one turn of its vector loop.
LANES = 128

# fmt: off
_EXACT = {
    "abs", "add", "clamp", "clamp_max", "clamp_min", "copy", "div", "eq", "fill", "ge", "gt", "le",
    "lt", "masked_fill", "mul", "ne", "neg", "sub", "where", "zero",
}
# fmt: on


def run(op: Op, args: Args, kwargs: Kwargs, first: int, last: int, total: int) -> Tensor:
    """Run `op` on flat operands that are the elements `first:last` of `total`."""
    if is_even(first, last, total) or first == last:
        return op(*args, **kwargs)
    lead = next(t for t in tensors_in(args, kwargs) if t.dim())
    if not lead.is_cpu or (rounds_once(name_of(op)) and not kwargs and not lead.is_complex()):
        return op(*args, **kwargs)
    return run_padded(op, args, kwargs, first, last, total)


def run_padded(
    function: Callable[..., Tensor], args: Args, kwargs: Kwargs, first: int, last: int, total: int
) -> Tensor:
    index, wanted, edge = _padding(first, last, total)

    def pad(value: Any) -> Any:
        return value.index_select(0, index) if isinstance(value, Tensor) and value.dim() else value

    padded = function(*map(pad, args), **{name: pad(value) for name, value in kwargs.items()})
    result = function(*args, **kwargs)
    result[edge] = padded[wanted]
    return result


@functools.lru_cache(maxsize=1024)
def _padding(first: int, last: int, total: int) -> tuple[Tensor, slice, slice]:
    """The elements that make whole vectors of the edge, and its place in those and in the part."""
    edge = max(first, last - LANES)
    start, stop = edge // LANES * LANES, min(-(-last // LANES) * LANES, total)
    with internals.outside_user_modes():
        index = torch.arange(start - first, stop - first, device="cpu").clamp_(0, last - first - 1)
    return index, slice(edge - start, last - start), slice(edge - first, None)


def is_even(first: int, last: int, total: int) -> bool:
    return first % LANES == 0 and (last % LANES == 0 or last == total)


def rounds_once(name: str) -> bool:
    """Whether an operator's result is exact or correctly rounded, and so the same in any loop."""
    return name.rstrip("_") in _EXACT
