"""The shard server's threads: one that accepts connections, and one for each connected client.

They send this rank's shards, and take part in rounds of messages while the script is busy. See
[Note: acting alone] in `comm/rounds.py`.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardtensor import internals
from shardtensor.comm import leaving, sections, signals, tree
from shardtensor.comm.server import wire
from shardtensor.comm.server.client import Client
from shardtensor.comm.server.wire import CPU, Answer, Kind, Request
from shardtensor.comm.verdicts import Stance
from shardtensor.comm.worker import Worker

_STOP = "stop"
_Reply = tuple[Answer, str, Tensor | None]


class Server:
    """One for each channel, from the time its ranks first meet. It outlasts the process group."""

    def __init__(self, channel: Any, token: str) -> None:
        self._channel, self._index, self._size = channel, channel.index, channel.size
        store = dist.PrefixStore(f"shardtensor/{token}", internals.default_store())
        # `Store.wait` blocks its connection, so the accepting thread has a connection of its own.
        self.store, inbox = internals.connect_again(store), internals.connect_again(store)
        self.client = Client(self.store, self._index, self._size)
        # The ranks that this one exchanges messages with in a round.
        self.neighbours = list({hop.peer: None for hop in tree.hops(self._index, self._size)})
        self.last_request = 0.0
        self._member: Any = None
        self._clients: list[int] = []
        # Summonses are sent from a separate thread. A send blocks until it is received, so two
        # serving threads that sent to each other would deadlock.
        self._messenger, self._summoned, self._lock = Worker(), 0, threading.RLock()
        self._threads: list[threading.Thread] = []
        self._spawn(lambda: self._accept_connections(inbox))

    def summon(self, number: int) -> None:
        """Have every rank take part in round `number`. Each forwards this to its neighbours."""

        def tell() -> None:
            client, request = self.client, Request(Kind.SUMMONS, rounds=number)
            connected = list(filter(client.is_connected, self.neighbours))
            others = [peer for peer in self.neighbours if peer not in connected]
            for peers in (*([peer] for peer in connected), others):
                with contextlib.suppress(RuntimeError):  # the round itself finds a lost rank
                    client.tell(peers, request)

        with self._lock:
            if self._summoned < number:
                self._summoned = number
                self._messenger.submit(tell)

    def stop(self) -> None:
        """Join the threads. If one returned from torch during shutdown, the process would abort."""
        with contextlib.suppress(RuntimeError, OSError):  # the store may have gone
            number = self.store.add(f"calls/{self._index}", 1)
            self.store.set(f"call/{self._index}/{number}", _STOP)
        self.client.close()
        self._messenger.stop(leaving.GRACE_SECONDS)
        deadline = time.monotonic() + leaving.GRACE_SECONDS
        self._threads[0].join(leaving.GRACE_SECONDS)
        for client in self._clients:
            wire.close(self._member, wire.client_of(client))
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0.1))

    def _spawn(self, target: Callable[[], None]) -> None:
        self._threads.append(thread := threading.Thread(target=target, daemon=True))
        thread.start()

    def _accept_connections(self, inbox: dist.Store) -> None:
        for number in range(1, 2**63):
            try:
                inbox.wait([key := f"call/{self._index}/{number}"], wire.FOREVER)
                if (caller := inbox.get(key).decode()) == _STOP:
                    return
            except (RuntimeError, OSError):  # the store has gone with its host
                return
            if (client := int(caller)) not in self._clients:
                with contextlib.suppress(RuntimeError):  # the caller has gone; others may come
                    self._connect(client, inbox)

    def _connect(self, client: int, inbox: dist.Store) -> None:
        if self._member is None:
            self._member = wire.new_member(inbox, wire.server_of(self._index), self._size)
        inbox.set(f"ready/{self._index}/{client}", "")
        greeting = wire.empty_message()
        self._member.send([greeting], wire.client_of(client), wire.GREETING_TAG).wait()
        self._clients.append(client)
        self._spawn(lambda: self._serve(wire.client_of(client)))

    def _serve(self, client: int) -> None:
        member, fields = (
            self._member,
            torch.empty(len(Request._fields), dtype=torch.int64, device=CPU),
        )
        with contextlib.suppress(RuntimeError):  # the client has gone, or this server is stopping
            while True:
                member.recv([fields], client, wire.REQUEST_TAG).wait(wire.FOREVER)
                request = Request(*fields.tolist())
                try:
                    said, text, values = self._answer(request)
                except Exception as error:  # the client must not wait for an answer in vain
                    said, text, values = Answer.DIFFERS, f"has failed to read it: {error!r}", None
                if request.kind != Kind.SUMMONS:
                    words = (bytes([said]) + text.encode()).ljust(wire.ANSWER_BYTES, b"\0")
                    answer = torch.frombuffer(bytearray(words), dtype=torch.uint8)
                    answer = answer[: wire.ANSWER_BYTES]
                    # Without values, send one byte: gloo accepts a message shorter than the buffer.
                    data = answer[:1] if values is None else values.view(torch.uint8)
                    for at, message in enumerate((answer, data)):
                        member.send([message], client, request.tag + at).wait()
                    del values, data, message

    def _answer(self, request: Request) -> _Reply:
        channel = self._channel
        if request.kind == Kind.STATUS:
            return self._status(request), "", None
        self.last_request = time.monotonic()
        channel.queue.prepare_thread()
        if request.kind == Kind.SUMMONS:
            self.summon(request.rounds)
            channel.rounds.attend_for_script(request.rounds)
            return Answer.SENT, "", None
        is_patient = request.kind != Kind.SHARD_AS_IT_IS
        if is_patient and (channel.rounds.finished < request.rounds or sections.may_be_writing()):
            return Answer.LATER, "", None
        if request.kind == Kind.OFFER:
            if (offer := channel.registry.offers.get(request.number)) is not None:
                return Answer.SENT, "", offer
            is_coming = self._status(request) is Answer.LATER and not channel.rounds.has_ended
            return Answer.LATER if is_coming else Answer.DIFFERS, "", None
        channel.queue.run_agreed()
        if (part := channel.registry.find(request.number)) is None:
            return Answer.DIFFERS, "has no such tensor", None
        digest, last_write = part.state()
        is_interrupted = channel.is_step_interrupted or sections.is_step_interrupted()
        if is_patient and digest != request.digest and not is_interrupted:
            return Answer.DIFFERS, f"has other values ({last_write})", None
        return Answer.SENT, "", part.on_host(request.start, request.stop)

    def _status(self, request: Request) -> Answer:
        """Whether this rank's script is waiting for the client's script."""
        channel, main = self._channel, sys._current_frames().get(threading.main_thread().ident or 0)
        if channel.rounds.has_ended or (main is not None and signals.in_handler(main)):
            return Answer.LATER
        if channel.rounds.stance is Stance.NEEDS_ALL or channel.running_pass is not None:
            return Answer.WAITS
        is_ahead = channel.rounds.collectives() > request.collectives
        return Answer.SEEMS_TO_WAIT if is_ahead else Answer.LATER
