"""Reading numbers off a GPU without waiting for it."""

import collections
import itertools

import torch
from torch import Tensor

from shardtensor.comm import callsite

# Numbers are compared this many meetings (see `agreement.py`) late, which is about two steps. The
# host is rarely further ahead of the device than that, so it need not wait.
_MEETINGS_BEHIND = 8


class Readback:
    """A copy of a small tensor that is on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True, copy=True)
        self._event = None if tensor.is_cpu else torch.Event(tensor.device)
        if self._event is not None:
            self._event.record(torch.accelerator.current_stream(tensor.device))

    @property
    def has_arrived(self) -> bool:
        return self._event is None or self._event.query()

    def value(self) -> Tensor:
        if self._event is not None:
            self._event.synchronize()
            self._event = None
        return self._copy


class DeviceNumbers:
    """Operands on a GPU, such as a learning rate, that must be equal on all ranks."""

    def __init__(self) -> None:
        self._waiting: collections.deque[tuple[int, Readback, str, callsite.Site]]
        self._waiting = collections.deque()

    def add(self, numbers: Tensor, name: str, meetings: int, site: callsite.Site) -> None:
        self._waiting.append((meetings, Readback(numbers), name, site))

    def due(self, meetings: int, *, can_wait: bool) -> list[tuple[str, str, callsite.Site]]:
        """The numbers to compare now, each with the tensor that it was written to, and the line."""
        waiting = list(self._waiting)  # the shard server may be adding to it
        due = itertools.takewhile(
            lambda entry: can_wait or entry[0] + _MEETINGS_BEHIND <= meetings, waiting
        )
        return [(repr(number.value().tolist()), name, site) for _, number, name, site in due]

    def drop(self, count: int) -> None:
        for _ in range(count):
            self._waiting.popleft()
