"""The bytes of plain tensors, whatever their dtype."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def as_array(tensor: Tensor) -> np.ndarray:
    """For reading a CPU tensor. `numpy()` would keep its storage from ever being resized."""
    return np.from_dlpack(tensor)


def host_bytes(tensor: Tensor) -> memoryview:
    """A dense tensor's values in row-major order, copied only if they do not lie so on the host."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().cpu()
    return as_array(flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)).data


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy to tensors of one dtype. CUDA's `_foreach_copy_` lacks some of the 8-bit floats."""
    if targets[0].itemsize == 1 and all(source.dtype is targets[0].dtype for source in sources):
        targets, sources = ([t.view(torch.uint8) for t in side] for side in (targets, sources))
    torch._foreach_copy_(list(targets), list(sources))
