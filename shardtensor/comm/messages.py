"""Merging a small Python value from every rank over gloo, along the hops that `tree` plans."""

import pickle
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from shardtensor.comm import tree
from shardtensor.comm.tree import Merge
from shardtensor.comm.world import Ranks

_SLOT_BYTES = 256
_LENGTH_BYTES = 8


class Endpoint(NamedTuple):
    """A rank's place in a gloo group, and how long it waits there for each message."""

    group: Any
    ranks: Ranks
    place: int
    timeout: timedelta

    def combine(self, own: Any, merge: Merge, conclude: Callable[[Any], Any] | None = None) -> Any:
        """All ranks' values merged or, with `conclude`, its result for that on the first rank."""
        among = self.place, len(self.ranks)
        hops = tree.hops_to_first(*among) if conclude else tree.hops(*among)
        result, lost = self._relay(hops, own, merge, None)
        if conclude:
            result = conclude(result) if self.place == 0 and not lost else None
            result, lost = self._relay(tree.hops_from_first(*among), result, merge, lost)
        if lost:
            raise lost
        return result

    def _relay(
        self, hops: Iterable[tree.Hop], value: Any, merge: Merge, lost: RuntimeError | None
    ) -> tuple[Any, RuntimeError | None]:
        for hop in hops:
            # After an error, send empty messages, so that all ranks learn that one is lost.
            try:
                body = self._swap(hop, pickle.dumps(value) if hop.sends and not lost else b"")
            except RuntimeError as error:
                lost = lost or error
                continue
            if hop.receives and not (body or lost):
                lost = RuntimeError(f"rank {self.ranks[hop.peer]} has lost touch with another")
            if hop.receives and not lost:
                theirs = pickle.loads(body)
                pair = (theirs, value) if hop.peer < self.place else (value, theirs)
                value = theirs if hop.is_result else merge(*pair)
        return value, lost

    def _swap(self, hop: tree.Hop, body: bytes) -> bytes:
        """Send and receive for one hop: a fixed-size message with the length, then any rest."""
        packet = (len(body).to_bytes(_LENGTH_BYTES, "little") + body).ljust(_SLOT_BYTES, b"\0")
        parts = (packet[:_SLOT_BYTES], packet[_SLOT_BYTES:]) if hop.sends else ()
        sends = [
            self.group.send([torch.frombuffer(bytearray(part), dtype=torch.uint8)], hop.peer, tag)
            for tag, part in enumerate(parts)
            if part
        ]

        def receive(size: int, tag: int) -> bytearray:
            memory = bytearray(size)
            tensor = torch.frombuffer(memory, dtype=torch.uint8)
            self.group.recv([tensor], hop.peer, tag).wait(self.timeout)
            return memory

        arrived = receive(_SLOT_BYTES, 0) if hop.receives else bytearray()
        stop = _LENGTH_BYTES + int.from_bytes(arrived[:_LENGTH_BYTES], "little")
        if stop > _SLOT_BYTES:
            arrived = arrived + receive(stop - _SLOT_BYTES, 1)
        for work in sends:
            work.wait(self.timeout)
        return bytes(arrived[_LENGTH_BYTES:stop])
