"""Advancing a rank's own generator state by as much as was drawn from a borrowed state.

To draw the same weights, all ranks borrow the first rank's state for a while. Afterwards each gets
its own state back, moved on as if it had made those draws.
"""

import torch
from torch import Tensor

from shardtensor.rng import mt19937
from shardtensor.rng.draw import Draw


class Follower:
    """Create this just after `generator` has been set to another state in place of its `own`."""

    def __init__(self, generator: torch.Generator, own: Tensor) -> None:
        self.generator, self._own, self._last = generator, own, generator.get_state()
        # The 32-bit outputs used so far. None after reseeding, which would have replaced `own` too.
        self._words: int | None = 0

    def note(self, draw: Draw) -> None:
        """Count a draw that the generator has just jumped over. It may be too long to search."""
        if self._is_twister(draw.state):
            self._walk_to(draw.state)
            self._last = self.generator.get_state()
            self._add(draw.words(self._last))

    def give_back(self) -> None:
        """Restore the generator's own state, advanced, unless it has been reseeded meanwhile."""
        generator, end = self.generator, self.generator.get_state()
        if not self._is_twister(end):
            offset, seed = generator.get_offset(), generator.initial_seed()
            start = torch.Generator(generator.device)
            if seed == start.set_state(self._last).initial_seed():
                generator.set_state(self._own)
                generator.set_offset(generator.get_offset() + offset - start.get_offset())
            return
        self._walk_to(end)
        if self._words is not None:
            generator.set_state(mt19937.advanced(self._own, self._words, like=end))

    def _walk_to(self, state: Tensor) -> None:
        if self._words is not None:
            is_same_stream = mt19937.seed_of(state) == mt19937.seed_of(self._last)
            self._add(mt19937.distance(self._last, state) if is_same_stream else None)

    def _add(self, words: int | None) -> None:
        is_known = self._words is not None and words is not None and words >= 0
        self._words = self._words + words if is_known else None  # type: ignore[operator]

    @staticmethod
    def _is_twister(state: Tensor) -> bool:
        return len(state) == mt19937.STATE_BYTES
