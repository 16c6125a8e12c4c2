"""A random draw of which any slice can be computed, at any later time."""

import contextlib
import contextvars
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from shardtensor.rng import cpu, mt19937, philox
from shardtensor.rng.kernel import Kernel

_SLICERS: dict[str, ModuleType] = {"cpu": cpu, "cuda": philox}
# Smaller draws are made whole, which is no more work than computing a slice's edges.
_ALWAYS_WHOLE = 48

# For each kind of kernel: whether its slices have passed the self-check.
_verdicts: dict[tuple[Any, ...], bool] = {}
_wholes: "weakref.WeakValueDictionary[Draw, Tensor]" = weakref.WeakValueDictionary()
_retained = contextvars.ContextVar[dict["Draw", Tensor] | None]("retained", default=None)


@contextlib.contextmanager
def caching_whole_draws() -> Iterator[object]:
    """Within the block, cache each draw that has to be made whole, for its other slices.

    The draws that were used stay cached for as long as the yielded object lives.
    """
    retained = _retained.get()
    token = _retained.set({} if retained is None else retained)
    try:
        yield _retained.get()
    finally:
        _retained.reset(token)


@dataclass(frozen=True, eq=False)
class Draw:
    """`numel` values from `kernel`, beginning at the generator state `state`."""

    kernel: Kernel
    numel: int
    state: Tensor

    def fill(self, out: Tensor, first: int) -> None:
        """Fill the flat `out` with the draw's values from element `first` on."""
        if slicer := self._slicer():
            slicer.fill(self.kernel, self.state, self.numel, out, first)
            return
        if (whole := _wholes.get(self)) is None:
            generator = self.kernel.generator_at(self.state)
            whole = _wholes[self] = self.kernel.sample(self.numel, generator)
        if (retained := _retained.get()) is not None:
            retained[self] = whole
        out.copy_(whole[first : first + len(out)])

    def end_state(self) -> Tensor:
        """The state in which the whole draw leaves the generator. Bad arguments raise here."""
        if slicer := self._slicer():
            return slicer.end_state(self.kernel, self.state, self.numel)
        generator = self.kernel.generator_at(self.state)
        self.kernel.sample(self.numel, generator)
        return generator.get_state()

    def words(self, end: Tensor) -> int | None:
        """How many 32-bit outputs this CPU draw uses, given its `end` state. None if unknown."""
        if self._slicer():
            return cpu.words_in(self.kernel, self.state, self.numel, end)
        return mt19937.distance(self.state, end)

    def _slicer(self) -> ModuleType | None:
        """The module that computes slices of this draw, or None if it must be drawn whole."""
        if self.numel < _ALWAYS_WHOLE:
            return None
        kernel = self.kernel
        # Only the range of `random_` changes how many words a value takes.
        args = kernel.args if kernel.op.overloadpacket is torch.ops.aten.random_ else None
        kind = (kernel.op, args, kernel.dtype, kernel.device, kernel.contiguous)
        slicer = _SLICERS.get(kernel.device.type)
        if kind not in _verdicts:
            _verdicts[kind] = slicer is not None and _passes_self_check(slicer, kernel)
            if not _verdicts[kind]:
                warnings.warn(
                    f"shardtensor cannot reproduce a slice of {kernel.op} for {kernel.dtype} on "
                    f"{kernel.device.type} with this build of torch. Each rank draws such tensors "
                    "whole and keeps its part: the values are right, but it is slower.",
                    stacklevel=2,
                )
        return slicer if _verdicts[kind] else None


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    module.init()
    index = module.current_device() if device.index is None else device.index
    return module.default_generators[index]


def _passes_self_check(slicer: ModuleType, kernel: Kernel) -> bool:
    """Compare slices with whole draws, since torch does not promise how kernels use a generator."""
    generator = torch.Generator(kernel.device).manual_seed(1)
    for numel in slicer.PROBE_SIZES:
        state = generator.get_state()
        whole = kernel.sample(numel, generator)
        try:
            if not torch.equal(slicer.end_state(kernel, state, numel), generator.get_state()):
                return False
            for first, last in ((0, 21), (numel // 2 + 1, numel // 2 + 60), (numel - 19, numel)):
                part = kernel.empty(last - first)
                slicer.fill(kernel, state, numel, part, first)
                if not torch.equal(part.view(torch.uint8), whole[first:last].view(torch.uint8)):
                    return False
        except (RuntimeError, ValueError):  # the state has another layout
            return False
    return True
