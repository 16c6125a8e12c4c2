"""Ordering the collectives of a forward or backward among the streams that the model uses.

[Note: streams]
A model may run two towers on two streams, and then one tower's weights are prefetched while the
other runs. So all collectives of a forward or backward run on one *home* stream, the first that it
uses. The home stream waits for the model's other streams before each collective, and a stream that
uses gathered weights or averaged gradients waits for the home stream.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_NO_CONTEXT = contextlib.nullcontext()


class PassStreams:
    def __init__(self) -> None:
        self.home: torch.Stream | None = None
        self.others: list[torch.Stream] = []

    def note(self, device: torch.device | None) -> None:
        """Record that the model computes on this accelerator's current stream."""
        if device is not None:
            stream = torch.accelerator.current_stream(device)
            if self.home is None:
                self.home = stream
            elif stream != self.home and stream.device == self.home.device:
                self.others += [stream] * (stream not in self.others)

    def at_home(self) -> contextlib.AbstractContextManager[Any]:
        if self.home is not None:
            self.note(self.home.device)
        return self._switched(self.home) if self.home is not None and self.others else _NO_CONTEXT

    @contextlib.contextmanager
    def _switched(self, home: torch.Stream) -> Iterator[None]:
        current = torch.accelerator.current_stream(home.device)
        for stream in self.others:
            home.wait_stream(stream)
        with home:
            yield
        if current != home:
            current.wait_stream(home)
