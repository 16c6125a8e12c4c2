"""Computing a slice of a draw, one call of a sampling operator such as `normal_`, on CUDA.

Philox is counter-based, so any offset can be set directly. A kernel runs its grid of threads in
passes. Each pass fills the next range of elements and moves the offset by 4. So a slice is drawn
from the start of a pass, and made long enough to get the same grid as the whole draw.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shardtensor.rng.kernel import Kernel

_BLOCK = 256
_OFFSET_PER_PASS = 4

# The sizes of the draws on which `draw.py` checks this module against torch.
PROBE_SIZES = (171, 3_000_003)


class Launch(NamedTuple):
    """A kernel launch at Philox `offset`. It gives `numel` elements of a draw, from `first` on."""

    offset: int
    first: int
    numel: int


@dataclass(frozen=True)
class Geometry:
    """How one kernel is launched on one device."""

    max_blocks: int
    values_per_thread: int
    itemsize: int
    # Torch splits a tensor in halves until its byte offsets fit in 32 bits.
    max_bytes: int = 2**31 - 1

    def pass_size(self, numel: int) -> int:
        return _BLOCK * min(-(-numel // _BLOCK), self.max_blocks) * self.values_per_thread

    def increment(self, numel: int) -> int:
        return _OFFSET_PER_PASS * -(-numel // self.pass_size(numel))

    def parts(self, numel: int) -> list[Launch]:
        """The launches that a whole draw makes, with offsets counted from its start."""
        launches, offset = [], 0

        def visit(first: int, count: int, is_root: bool) -> None:
            nonlocal offset
            fits = (count - 1) * self.itemsize < self.max_bytes
            if fits:
                launches.append(Launch(offset, first, count))
            if fits or is_root:  # torch advances the offset once before it splits
                offset += self.increment(count)
            if not fits:
                visit(first, count // 2, False)
                visit(first + count // 2, count - count // 2, False)

        visit(0, numel, True)
        return launches

    def total_increment(self, numel: int) -> int:
        last = self.parts(numel)[-1]
        return last.offset + self.increment(last.numel)

    def launches(self, numel: int, first: int, last: int) -> Iterator[tuple[Launch, int]]:
        """Launches that hold the elements `first:last`, each with the end of its valid part."""
        for part in self.parts(numel):
            start, stop = max(first - part.first, 0), min(last - part.first, part.numel)
            if start < stop:
                size = self.pass_size(part.numel)
                passes = start // size
                same_grid = min(part.numel, _BLOCK * self.max_blocks)
                count = max(stop - passes * size, same_grid)
                offset = part.offset + _OFFSET_PER_PASS * passes
                yield Launch(offset, part.first + passes * size, count), part.first + stop


def fill(kernel: Kernel, state: Tensor, numel: int, out: Tensor, first: int) -> None:
    """Fill `out` with the values from `first` on of a draw of `numel` that begins at `state`."""
    generator = kernel.generator_at(state)
    base = generator.get_offset()
    for launch, stop in _geometry(kernel).launches(numel, first, first + len(out)):
        generator.set_offset(base + launch.offset)
        values = kernel.sample(launch.numel, generator)
        start = max(first, launch.first)
        out[start - first : stop - first] = values[start - launch.first : stop - launch.first]


def end_state(kernel: Kernel, state: Tensor, numel: int) -> Tensor:
    """The state in which a draw of `numel` that begins at `state` leaves the generator."""
    kernel.sample(1, kernel.generator_at(state))  # raises now if the arguments are bad
    generator = kernel.generator_at(state)
    generator.set_offset(generator.get_offset() + _geometry(kernel).total_increment(numel))
    return generator.get_state()


@functools.lru_cache(maxsize=1024)
def _geometry(kernel: Kernel) -> Geometry:
    device = torch.cuda.get_device_properties(kernel.device)
    blocks = device.multi_processor_count * (device.max_threads_per_multi_processor // _BLOCK)
    # A thread makes two or four values in a pass, by the dtype or, for `random_`, by the range.
    generator = torch.Generator(kernel.device)
    kernel.sample(4 * _BLOCK * blocks, generator)
    passes = generator.get_offset() // _OFFSET_PER_PASS
    return Geometry(blocks, max(4 // max(passes, 1), 1), kernel.dtype.itemsize)
