"""Hashes that are equal on ranks that do the same thing. See [Note: agreement]."""

import functools
import zlib

import torch
from torch import Tensor

# Larger tensors are sampled: reading all of one would cost every rank the whole, not 1/N.
_EXACT_BYTES = 4 << 20
_SAMPLES = 256


def of_text(text: str) -> int:
    return zlib.crc32(text.encode())


@functools.cache
def of_name(named: object) -> int:
    """The digest of an operator, a dtype or anything else that a fixed name identifies."""
    return of_text(str(named))


def of_values(tensor: Tensor, *, exact: bool = False) -> int:
    """The digest of a plain tensor's values: of all of them, or of a sample if it is large."""
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
        return 0
    values = tensor.detach()
    if not exact and values.nbytes > _EXACT_BYTES:
        last = values.numel() - 1
        # A product with a prime, unlike even steps, does not stay in one column.
        spread = torch.arange(_SAMPLES, device=values.device) * 2654435761 % last
        spread[1] = last
        index = []
        for size in reversed(values.shape):
            index.append(spread % size)
            spread = spread // size
        values = values[tuple(reversed(index))]
    flat = values.resolve_conj().resolve_neg().contiguous().cpu()
    raw = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
    return zlib.crc32(raw.numpy().data, of_name(tensor.dtype))


def of_number(value: float) -> int:
    # Python hashes numbers alike in every process, except for NaN, and gives -1 the hash of -2.
    return hash((value, value == -1)) if value == value else 0


def of_argument(value: object) -> int:
    """The digest of an operator's argument that is not a sharded tensor."""
    if isinstance(value, (float, int)):
        return of_number(value)
    if isinstance(value, Tensor):
        is_number = not value.dim() and value.is_cpu and value.is_floating_point()
        return of_number(value.item()) if is_number else of_values(value)
    if isinstance(value, list | tuple):
        return hash(tuple(map(of_argument, value)))
    if isinstance(value, torch.device):
        return of_name(value.type)
    if isinstance(value, torch.Generator):
        return 0
    return zlib.crc32(repr(value).encode())
