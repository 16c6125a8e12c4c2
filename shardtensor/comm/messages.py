"""One round of small messages among a channel's ranks, along the hops of `tree`."""

import pickle
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardtensor.comm import tree
from shardtensor.comm.tree import Merge
from shardtensor.comm.world import Ranks

_SLOT_BYTES = 256
_LENGTH_BYTES = 8


class Slip(NamedTuple):
    """What some ranks bring to a meeting."""

    # What they have come to read, 0 if they need all ranks, and None if they differ.
    topic: int | None
    # The same for the last of them alone.
    last_topic: int
    needs_all: bool
    value: Any


class Line(NamedTuple):
    """A rank's place in a gloo group, and how long it waits there for each message."""

    group: dist.ProcessGroup
    ranks: Ranks
    place: int
    timeout: timedelta

    def talk(self, own: Slip, merge: Merge, conclude: Callable[[Any], Any] | None = None) -> Slip:
        """All ranks' slips merged or, with `conclude`, what the first rank makes of that."""

        def merge_slips(low: Any, high: Any) -> Any:
            is_same = low[0] == high[0] == own.topic
            topic = low[0] if low[0] == high[0] else None
            return topic, high[1], low[2] or high[2], merge(low[3], high[3]) if is_same else None

        among = self.place, len(self.ranks)
        hops = tree.hops_to_first(*among) if conclude else tree.hops(*among)
        result, lost = self._relay(hops, tuple(own), merge_slips, None)
        if conclude:
            result = (0, 0, True, conclude(result[3]) if self.place == 0 and not lost else None)
            result, lost = self._relay(tree.hops_from_first(*among), result, merge_slips, lost)
        if lost:
            raise lost
        return Slip(*result)

    def _relay(
        self, hops: Iterable[tree.Hop], value: Any, merge: Merge, lost: RuntimeError | None
    ) -> tuple[Any, RuntimeError | None]:
        for hop in hops:
            # An empty message passes on that a rank is lost, to those that do not talk to it.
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
        """One message of a fixed size, which gives the length, and another if more is needed."""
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
