"""Asking Linux for all of a buffer's pages in one call, which is quicker than a fault for each."""

import ctypes
import mmap
import sys

from torch import Tensor

_MADV_POPULATE_WRITE = 23
_SMALLEST_BYTES = 256 << 10

_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def populate(buffer: Tensor) -> Tensor:
    """Prepare a buffer that is about to be written in full. The kernel may ignore this."""
    if _madvise is not None and buffer.is_cpu and buffer.nbytes >= _SMALLEST_BYTES:
        address = buffer.data_ptr()
        start = address - address % mmap.PAGESIZE
        length = address + buffer.nbytes - start
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_POPULATE_WRITE)
    return buffer
