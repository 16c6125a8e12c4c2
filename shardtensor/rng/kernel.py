"""One of torch's in-place sampling operators, with its arguments."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardtensor.internals import Op


@dataclass(frozen=True)
class Kernel:
    op: Op
    args: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    # On the CPU, `normal_` gives a contiguous tensor other values than a strided one.
    contiguous: bool

    def __call__(self, out: Tensor, generator: torch.Generator) -> None:
        """Fill the flat, contiguous `out`, with a strided tensor's values unless `contiguous`."""
        if self.contiguous:
            self.op(out, *self.args, generator=generator)
        else:
            out.copy_(self.op(self.empty(2 * len(out))[::2], *self.args, generator=generator))

    def empty(self, numel: int) -> Tensor:
        return torch.empty(numel, dtype=self.dtype, device=self.device)

    def sample(self, numel: int, generator: torch.Generator) -> Tensor:
        out = self.empty(numel)
        self(out, generator)
        return out

    def generator_at(self, state: Tensor) -> torch.Generator:
        return torch.Generator(self.device).set_state(state)
