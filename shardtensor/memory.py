"""Reading, copying and comparing plain tensors' bytes in any dtype, and fast loops over tensors."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardtensor import internals

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_exhaust = collections.deque[object](maxlen=0).extend


def as_array(tensor: Tensor) -> np.ndarray:
    """A numpy view of a CPU tensor. `Tensor.numpy()` would make its storage unresizable."""
    return np.from_dlpack(tensor)


def host_bytes(tensor: Tensor) -> memoryview:
    """A tensor's bytes in row-major order. They are copied unless it is contiguous on the CPU."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().cpu()
    return as_array(flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)).data


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy to tensors of one dtype. CUDA's `_foreach_copy_` lacks some of the 8-bit floats."""
    if targets[0].itemsize == 1 and all(source.dtype is targets[0].dtype for source in sources):
        targets, sources = ([t.view(torch.uint8) for t in side] for side in (targets, sources))
    torch._foreach_copy_(list(targets), list(sources))


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    if not internals.computes_values():
        return True
    if first.is_complex():
        first, second = (torch.view_as_real(t.resolve_conj()) for t in (first, second))
    words = _WORDS[first.itemsize]
    a, b = first.resolve_neg().view(words), second.resolve_neg().view(words)
    is_long = a.is_cpu and a.numel() > 1024  # where numpy's loop is several times faster
    return bool((as_array(a) == as_array(b)).all()) if is_long else torch.equal(a, b)


def for_each(function: Callable[..., object], *columns: Iterable[Any]) -> None:
    """Call `function` with each row of the columns. The loop runs in C."""
    _exhaust(map(function, *columns))
