"""A thread that hands out this rank's shards while the rank itself is elsewhere.

[Note: reading alone]
Under DDP every rank has everything, so scripts save, log and evaluate on one rank. A rank that
comes to a meeting only to read does not insist on the others. If they all come for the same, it is
one collective as ever. If they come for something else they meet again, and if they do not come
soon the reader stops waiting. Either way it asks their deputies, and names the values that it
means by their digest. A deputy sleeps on the job's store, and sends from host memory.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardtensor import internals
from shardtensor.comm import groups, handshake, leaving

_FOREVER = timedelta(days=3650)
_STOP = b"null"
_RECEIVING, _SENDING = range(2)

# Is told for how long a reader has waited in all, and for how long for one answer.
Waiting = Callable[[float, float], None]


class NotYet(Exception):
    """This rank has not got as far as the values that are asked for."""


class Gone(Exception):
    """It has got further, or went another way. The message says how."""


class Wish(NamedTuple):
    """What a reader means: a storage's digest, and which it is of the `total` that have that.

    Adam's two moments have one history, but other values. A `total` of 0 means a model's buffers.
    """

    identity: int
    value: int
    ordinal: int
    total: int
    # Whether it was there when all ranks last met, so that none can still be going to make it.
    is_old: bool


class Deputy:
    # Finds this rank's bytes for a wish, given whether the rank waits for the reader.
    # `tensor/` sets it.
    find: ClassVar[Callable[[Wish, bool], Tensor]]

    def __init__(self, channel: Any, token: str) -> None:
        self._channel, self._index, self._size = channel, channel.index, channel.size
        store = dist.PrefixStore(f"shardtensor/{token}", internals.default_store())
        # A store that waits holds its connection, so the thread has one of its own.
        self._store, inbox = internals.connect_again(store), internals.connect_again(store)
        self._ends: dict[int, Any] = {}
        self._lock, self._asking = threading.Lock(), threading.Lock()
        self._asked, self._has_left, self._last_request = 0, False, 0.0
        self._thread = threading.Thread(target=self._serve, args=(inbox,), daemon=True)
        self._thread.start()

    def count_in(self, key: str) -> int:
        """How many ranks have called this with one key."""
        return self._store.add(key, 1)

    def ask(self, parts: Sequence[tuple[int, Wish, Tensor]], wait: Waiting) -> None:
        """Fill host tensors from the ranks with these indices."""
        with self._asking:  # answers are told apart only by their order
            self._ask(parts, wait)

    def _ask(self, parts: Sequence[tuple[int, Wish, Tensor]], wait: Waiting) -> None:
        start, left = time.monotonic(), [part for part in parts if part[2].numel()]
        while left:
            self._asked += 1
            for at, (peer, wish, _) in enumerate(left):
                self._post(
                    peer, [self._index, f"{self._asked}.{at}", self._channel.meetings, *wish]
                )
            later, gone = [], None
            for at, part in enumerate(left):
                key = f"answer/{self._index}/{self._asked}.{at}"
                asked = time.monotonic()
                while not self._store.check([key]):
                    self._pause(start, wait, time.monotonic() - asked)
                answer = self._store.get(key).decode()
                self._store.delete_key(key)
                if answer == "sent":
                    sender = 2 * part[0] + _SENDING
                    self._end(_RECEIVING).recv([part[2].view(torch.uint8)], sender, 0).wait()
                elif answer == "later":
                    later.append(part)
                else:
                    gone = gone or Gone(f"rank {self._channel.ranks[part[0]]} {answer}")
            if gone is not None:
                raise gone
            if left := later:
                self._pause(start, wait, 0)

    def has_left(self, peer: int) -> bool:
        return self._store.check([f"left/{peer}"])

    def announce_end(self) -> None:
        """This rank's script has ended."""
        self._has_left = True
        if self._store.add("done", 1) == self._size:
            self._store.set("all done", "")

    def linger(self, idle_seconds: float) -> bool:
        """Serve until all ranks' scripts have ended, or else nobody has asked for a while."""
        start = time.monotonic()
        while not self._store.check(["all done"]):
            if (waited := time.monotonic() - max(start, self._last_request)) > idle_seconds:
                return False
            handshake.pause(waited)
        return True

    def stop(self) -> None:
        """A thread that came back from the store while the interpreter ends would abort it."""
        if self._thread.is_alive():
            self._store.set(f"left/{self._index}", "")
            self._post(self._index, None)
            self._thread.join(leaving.GRACE_SECONDS)
        self._ends = {}

    def _pause(self, start: float, wait: Waiting, unanswered: float) -> None:
        wait(waited := time.monotonic() - start, unanswered)
        handshake.pause(waited)

    def _post(self, peer: int, request: Any) -> None:
        number = self._store.add(f"requests/{peer}", 1)
        self._store.set(f"request/{peer}/{number}", json.dumps(request))

    def _end(self, side: int) -> Any:
        """This rank's end for receiving or for sending. Each is a member of its own in one group.

        No socket is opened until the first read, and then only to the ranks that it needs. A member
        is locked while it waits for a connection, so two threads with one could block each other.
        """
        with self._lock:
            if side not in self._ends:
                store = dist.PrefixStore("data", internals.connect_again(self._store))
                timeout = timedelta(seconds=groups.timeout_seconds(None))
                place = 2 * self._index + side, 2 * self._size
                with groups.environment("TORCH_GLOO_LAZY_INIT", "1"):
                    self._ends[side] = dist.ProcessGroupGloo(store, *place, timeout)
            return self._ends[side]

    def _serve(self, inbox: dist.Store) -> None:
        for number in range(1, 2**63):
            try:
                inbox.wait([key := f"request/{self._index}/{number}"], _FOREVER)
                if (request := inbox.get(key)) == _STOP:
                    return
                inbox.delete_key(key)
            except (RuntimeError, OSError):  # the store has gone with its host
                return
            asker, name, meetings, *wish = json.loads(request)
            self._last_request = time.monotonic()
            answer, part = self._answer(Wish(*wish), meetings)
            with contextlib.suppress(RuntimeError):  # the reader has gone; others may still come
                group = None if part is None else self._end(_SENDING)
                inbox.set(f"answer/{asker}/{name}", answer)
                if group is not None and part is not None:
                    group.send([part.view(torch.uint8)], 2 * asker + _RECEIVING, 0).wait()

    def _answer(self, wish: Wish, meetings: int) -> tuple[str, Tensor | None]:
        channel = self._channel
        if channel.meetings < meetings and not self._has_left:
            return "later", None
        try:
            return "sent", Deputy.find(wish, self._has_left or channel.needs_all_ranks)
        except NotYet:
            return "later", None
        except Gone as error:
            return str(error), None
        except Exception as error:  # the reader must not wait for an answer in vain
            return f"has failed to read its part: {error!r}", None
