"""Which accelerator stream runs queued operators (jobs), and the copies that serve other ranks.

The script's stream may be blocked in a collective that waits for the very rank that is reading. So
unless all ranks have just met, jobs and copies run on a side stream. It waits only for events that
were recorded before any such collective: when a job was queued, and after the last writes.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


class Queued(NamedTuple):
    """The stream that was current when a job was queued, and an event recorded on it then."""

    stream: torch.Stream
    event: Any

    @staticmethod
    def now(device: torch.device) -> "Queued":
        stream = torch.accelerator.current_stream(device)
        return Queued(stream, stream.record_event())


class Streams:
    def __init__(self) -> None:
        # The accelerator that a mesh's shards were last put on.
        self.device: torch.device | None = None
        self._own: dict[torch.device, torch.Stream] = {}
        self._written: Any = None

    def note_writes(self) -> None:
        """Record an event after writes to shards on the current stream, for readers to wait on."""
        if self.device is not None:
            self._written = torch.accelerator.current_stream(self.device).record_event()

    @contextlib.contextmanager
    def running(self, queued: Queued, *, have_all_met: bool) -> Iterator[None]:
        """Run a job on the right stream, and make the script's later work wait for it."""
        if have_all_met:
            current = torch.accelerator.current_stream(queued.stream.device)
            stream = queued.stream
        else:
            current, stream = queued.stream, self._stream_on(queued.stream.device)
            stream.wait_event(queued.event)
        with stream:
            yield
        if stream != current:
            current.wait_stream(stream)

    @contextlib.contextmanager
    def reading(self, device: torch.device, fill_event: Any) -> Iterator[None]:
        if device.type == "cpu":
            yield
            return
        with self._stream_on(device) as stream:
            for event in filter(None, (self._written, fill_event)):
                stream.wait_event(event)
            yield

    def _stream_on(self, device: torch.device) -> torch.Stream:
        if device not in self._own:
            self._own[device] = torch.Stream(device)
        return self._own[device]
