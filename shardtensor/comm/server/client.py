"""Sending requests to other ranks' shard servers, the threads that serve their shards."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardtensor.comm import handshake, leaving
from shardtensor.comm.server import wire
from shardtensor.comm.server.wire import CPU, Answer, Kind, Request

# A rank's index in the channel, the request to it, and host memory for the values that it sends.
Question = tuple[int, Request, Tensor]

# A server's thread answers at once, unless its process is stopped or has gone.
_MOST_SECONDS_TO_CONNECT = 60.0
# How long an urgent read waits for the expected values before it accepts whatever the shards hold.
_SECONDS_BEFORE_TAKING_ANY = 2.0


class Differs(Exception):
    """A rank has unexpected values, or none. The arguments are its index and its message."""


class Client:
    def __init__(self, store: dist.Store, index: int, size: int) -> None:
        self._store, self._index, self._size = store, index, size
        self._member: Any = None
        self._connected: set[int] = set()
        # A signal handler may enter this again.
        self._lock = threading.RLock()
        self._serials = itertools.count()
        # Unfinished transfers, kept alive: gloo stops reading a connection if a buffer is freed.
        self._abandoned: list[Any] = []
        # The `Request.rounds` of the last urgent read that gave up waiting. Later urgent reads with
        # the same count do not wait again.
        self._takes_any_after = -1
        self.is_closed = False

    def fetch(
        self, questions: Sequence[Question], check: Callable[[float], bool], *, is_urgent: bool
    ) -> None:
        """Repeat the requests until all ranks have sent their values.

        `check` gets the seconds waited so far, and returns whether to accept shards in any state
        from then on. A read `is_urgent` if it cannot wait for the others, as in a signal handler.
        """
        start, differs_since = time.monotonic(), None
        patience = leaving.GRACE_SECONDS if is_urgent else _MOST_SECONDS_TO_CONNECT
        self.connect((peer for peer, _, _ in questions), patience)
        takes_any = False
        while questions:
            waited, rounds = time.monotonic() - start, questions[0][1].rounds
            if is_urgent and waited > _SECONDS_BEFORE_TAKING_ANY:
                self._takes_any_after = rounds
            takes_any |= is_urgent and self._takes_any_after == rounds
            if takes_any and questions[0][1].kind == Kind.SHARD:
                kind = Kind.SHARD_AS_IT_IS
                questions = [(peer, r._replace(kind=kind), out) for peer, r, out in questions]
            answers = list(zip(questions, self.ask(questions), strict=True))
            questions = [question for question, (said, _) in answers if said is not Answer.SENT]
            # A rank may differ briefly, between agreeing to a write and making it.
            differing = [(q[0], text) for q, (said, text) in answers if said is Answer.DIFFERS]
            differs_since = (differs_since or time.monotonic()) if differing else None
            if differs_since and time.monotonic() - differs_since > leaving.GRACE_SECONDS:
                raise Differs(*differing[0])
            if questions:
                takes_any |= check(waited)
                handshake.pause(waited)

    def ask(self, questions: Sequence[Question]) -> list[tuple[Answer, str]]:
        """Send each request once. Receives are posted first, so a server never waits for us."""
        member, works = self._member, []
        answers = torch.empty(len(questions), wire.ANSWER_BYTES, dtype=torch.uint8, device=CPU)
        try:
            for (peer, request, values), answer in zip(questions, answers, strict=True):
                tag, server = wire.FIRST_TAG + next(self._serials) % 2**29 * 2, wire.server_of(peer)
                works.append(member.recv([answer], server, tag))
                works.append(member.recv([values.view(torch.uint8)], server, tag + 1))
                works.append(self._post(peer, request._replace(tag=tag)))
            while works:
                works[-1].wait()
                works.pop()
        finally:
            self._abandoned += works
        texts = (bytes(row[1:]).rstrip(b"\0").decode(errors="ignore") for row in answers.numpy())
        return list(zip(map(Answer, answers[:, 0].tolist()), texts, strict=True))

    def statuses(self, peers: Sequence[int], collectives: int = 0) -> list[Answer]:
        """Ask whether each of these ranks waits for this one. Raises if one has exited."""
        self.connect(peers, leaving.GRACE_SECONDS)
        request = Request(Kind.STATUS, collectives=collectives)
        questions = [(peer, request, wire.empty_message()) for peer in peers]
        return [answer for answer, _ in self.ask(questions)]

    def tell(self, peers: Sequence[int], request: Request) -> None:
        """Send a request that has no answer to each rank, as soon as it can be reached."""
        self.connect(peers, _MOST_SECONDS_TO_CONNECT, lambda peer: self._post(peer, request).wait())

    def is_connected(self, peer: int) -> bool:
        return peer in self._connected

    def connect(
        self, peers: Iterable[int], patience: float, then: Callable[[int], None] = lambda _: None
    ) -> None:
        """Connect to each server, and call `then` for it.

        Gloo would wait long for a rank that has exited, so each server confirms in the store first.
        """
        start, calls = time.monotonic(), {}
        for peer in peers:
            if peer in self._connected:
                then(peer)
            else:
                calls[peer] = self._request_connection(peer)
        while calls:
            for peer in [peer for peer, key in calls.items() if self._store.check([key])]:
                self._receive_greeting(peer)
                del calls[peer]
                then(peer)
            if calls and (self.is_closed or time.monotonic() - start > patience):
                raise dist.DistNetworkError(f"no connection to the shard server of {min(calls)}")
            handshake.pause(time.monotonic() - start if calls else 0)

    def close(self) -> None:
        self.is_closed = True
        if self._connected:
            wire.close(self._member, wire.server_of(min(self._connected)))

    def _request_connection(self, peer: int) -> str:
        """Returns the key that the server sets when it is ready to connect."""
        with self._lock:
            if self._member is None:
                self._member = wire.new_member(self._store, wire.client_of(self._index), self._size)
        number = self._store.add(f"calls/{peer}", 1)
        self._store.set(f"call/{peer}/{number}", str(self._index))
        return f"ready/{peer}/{self._index}"

    def _receive_greeting(self, peer: int) -> None:
        with self._lock:
            if peer not in self._connected:
                greeting = wire.empty_message()
                self._member.recv([greeting], wire.server_of(peer), wire.GREETING_TAG).wait()
                self._connected.add(peer)

    def _post(self, peer: int, request: Request) -> Any:
        fields = torch.tensor(request, dtype=torch.int64, device=CPU)
        return self._member.send([fields], wire.server_of(peer), wire.REQUEST_TAG)
