"""Running an elementwise operator on a part of a tensor, with the bits of the whole.

A CPU kernel handles the last few elements of a call in a scalar loop, which may round differently
from its vector loop. A shard ends at another place than the whole tensor, so its last elements are
computed again, each in the position that it has in a vector of the whole.
"""

import torch
from torch import Tensor

from shardtensor.dispatch import Args, Kwargs
from shardtensor.internals import Op
from shardtensor.ops.operands import name_of, replace, tensors_in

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

    edge = max(first, last - LANES)
    start, stop = edge // LANES * LANES, min(-(-last // LANES) * LANES, total)
    index = torch.arange(start - first, stop - first, device="cpu").clamp_(0, last - first - 1)
    padded_args, padded_kwargs = replace(Tensor, lambda t: t[index] if t.dim() else t, args, kwargs)
    padded = op(*padded_args, **padded_kwargs)
    result = op(*args, **kwargs)
    result[edge - first :] = padded[edge - start : last - start]
    return result


def is_even(first: int, last: int, total: int) -> bool:
    return first % LANES == 0 and (last % LANES == 0 or last == total)


def rounds_once(name: str) -> bool:
    """Whether an operator's result is exact or correctly rounded, and so the same in any loop."""
    return name.rstrip("_") in _EXACT
