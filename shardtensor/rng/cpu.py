"""Computing a slice of a draw, one call of a sampling operator such as `normal_`, on the CPU.

[Note: drawing a slice]
A kernel turns groups of the generator's 32-bit outputs, called words, into groups of values: one
value at a time for most, a pair for `log_normal_` and strided `normal_`, sixteen for contiguous
`normal_`. So torch's own kernel gives the same values from the start of any group on, if the
generator is moved there first. The end of a draw has special rules: the last block is drawn again,
and an unused normal stays in the generator. We do not imitate those. A slice that includes the last
values is drawn through to the real end.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.rng import mt19937
from shardtensor.rng.kernel import Kernel

# A multiple of every kernel's group size.
_GROUP = 16
# Each thread must jump a generator ahead, which pays only for this many elements.
_ELEMENTS_PER_THREAD = 1 << 19
# Strided draws go through a temporary, so they are made in batches of this many elements.
_BATCH = 1 << 20

# The sizes of the draws on which `draw.py` checks this module against torch.
PROBE_SIZES = (160, 171, 200_003)


def fill(kernel: Kernel, state: Tensor, numel: int, out: Tensor, first: int) -> None:
    """Fill `out` with the values from `first` on of a draw of `numel` that begins at `state`."""
    threads = min(torch.get_num_threads(), len(out) // _ELEMENTS_PER_THREAD)
    if threads < 2:
        _fill(kernel, state, numel, out, first)
        return

    def fill_share(bounds: tuple[int, int]) -> None:
        with internals.outside_user_modes(), torch.inference_mode(out.is_inference()):
            _fill(kernel, state, numel, out[bounds[0] : bounds[1]], first + bounds[0])

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fill_share, pairwise(len(out) * i // threads for i in range(threads + 1))))


def end_state(kernel: Kernel, state: Tensor, numel: int) -> Tensor:
    """The state in which a draw of `numel` that begins at `state` leaves the generator."""
    generator, at = _seek(kernel, state, numel, numel)
    kernel.sample(numel - at, generator)
    return generator.get_state()


def words_in(kernel: Kernel, state: Tensor, numel: int, end: Tensor) -> int | None:
    """How many words a draw of `numel` from `state` to `end` has used. None if unknown."""
    generator, at = _seek(kernel, state, numel, numel)
    rest = mt19937.distance(generator.get_state(), end)
    return None if rest is None else max(at - _spare(kernel, state), 0) * _cost(kernel)[0] + rest


def _fill(kernel: Kernel, state: Tensor, numel: int, out: Tensor, first: int) -> None:
    last = first + len(out)
    generator, at = _seek(kernel, state, numel, first)
    tail = _tail_start(kernel, state, numel)
    while at < last:
        inside = (min(last, tail) - at) // _GROUP * _GROUP
        if at >= first and inside > 0:
            count = inside if kernel.contiguous else min(inside, _BATCH)
            kernel(out[at - first : at - first + count], generator)
        else:
            count = _GROUP if at + _GROUP <= tail else numel - at
            start, stop = max(at, first), min(at + count, last)
            edge = kernel.sample(count, generator)
            out[start - first : stop - first] = edge[start - at : stop - at]
        at += count


def _spare(kernel: Kernel, state: Tensor) -> int:
    """1 if the draw's first value is one that an earlier draw left over, else 0."""
    return int(_cost(kernel)[1] and mt19937.has_spare_normal(state))


def _tail_start(kernel: Kernel, state: Tensor, numel: int) -> int:
    """The last group boundary that leaves at least one whole group before the end."""
    return numel - _GROUP - (numel - _spare(kernel, state)) % _GROUP


def _seek(kernel: Kernel, state: Tensor, numel: int, wanted: int) -> tuple[torch.Generator, int]:
    """A generator moved to an element at or before `wanted`, and that element's index."""
    generator = kernel.generator_at(state)
    spare = _spare(kernel, state)
    at = min(wanted - (wanted - spare) % _GROUP, _tail_start(kernel, state, numel))
    if at <= 0:
        return generator, 0
    if spare:
        kernel.sample(1, generator)
    mt19937.skip(generator, (at - spare) * _cost(kernel)[0])
    return generator, at


@functools.lru_cache(maxsize=1024)
def _cost(kernel: Kernel) -> tuple[int, bool]:
    """Measure the words that `kernel` uses for an element, and whether it works in pairs."""
    generator = torch.Generator().manual_seed(0)
    kernel.sample(4 * _GROUP, generator)
    words = mt19937.position(generator.get_state()) // (4 * _GROUP)
    kernel.sample(_GROUP + 1, generator)
    return words, mt19937.has_spare_normal(generator.get_state())
