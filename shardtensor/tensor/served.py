"""One rank's part of a storage, as seen by the shard server, which sends it to other ranks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.deferred import evaluate
from shardtensor.deferred.writes import Contents
from shardtensor.tensor.digest import Digest


class Shard(NamedTuple):
    """A shard's memory or deferred log. It outlives its storage while other ranks may read it."""

    local: Tensor | None
    contents: Contents | None
    start: int
    form: int
    digest: Digest
    fill_event: Any
    queue: Any

    def state(self) -> tuple[int, str]:
        return hash((self.digest.value, self.form)), self.digest.describe()

    def on_host(self, start: int, stop: int) -> Tensor:
        source: Any = self.contents if self.local is None else self.local
        with (
            internals.outside_user_modes(),
            self.queue.streams.reading(source.device, self.fill_event),
        ):
            if self.local is not None:
                return self.local[start - self.start : stop - self.start].cpu()
            memory = torch.empty(stop - start, dtype=source.dtype, device=source.device)
            return evaluate.fill_range(source, memory, start).cpu()
