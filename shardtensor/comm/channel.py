"""A private connection among some ranks.

The groups here are made straight from the store. The user's collectives cannot pair up with
ours, and torch's numbering of the user's groups does not move.
"""

import atexit
import collections
import contextlib
import logging
import math
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardtensor import digest, internals
from shardtensor.comm import callsite
from shardtensor.errors import RankLostError, RankTimeoutError, ShardError, UsageError

_TIMEOUT_VARIABLE = "SHARDTENSOR_TIMEOUT"
_DEFAULT_TIMEOUT = 1800.0
_NOTICE_AFTER = 15.0
_POLL = timedelta(seconds=0.5)
_SLOT_BYTES = 512
_LENGTH_BYTES = 8

_LONE_RANK_REMEDY = (
    "Every rank must run this line, since each holds a part of the values. To use them on one "
    "rank, put its code inside `with shardtensor.gathered(...):`, which all ranks enter, or call "
    "`shardtensor.full_state_dict(model, rank=0)` on all ranks."
)

_log = logging.getLogger("shardtensor")
_channels: dict[tuple[int, ...], "Channel"] = {}
# Keeps the keys of a new channel apart from those of an old one on the same store.
_generations: collections.Counter[tuple[int, ...]] = collections.Counter()

Purpose = Callable[[], str]


def timeout_seconds() -> float:
    text = os.getenv(_TIMEOUT_VARIABLE)
    try:
        seconds = float(text) if text else _DEFAULT_TIMEOUT
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < 1e9:
        raise UsageError(
            f"{_TIMEOUT_VARIABLE} is {text!r}. Set it to a positive number of seconds."
        )
    return seconds


def channel_of(ranks: tuple[int, ...]) -> "Channel":
    """The channel among these global ranks, of which the caller is one."""
    channel = _channels.get(ranks)
    if channel is None or channel.world is not dist.group.WORLD:
        channel = _channels[ranks] = Channel(ranks)
    return channel


class Channel:
    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks
        self.world = dist.group.WORLD
        self.index = ranks.index(dist.get_rank())
        # Under the fake process group nobody answers, so every peer is taken to say what we say.
        self.is_fake = dist.get_backend() == "fake"
        self.tags: collections.Counter[tuple[str, int]] = collections.Counter()
        # How many exchanges there have been: the same number on every rank.
        self.exchanges = 0
        self._groups: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._failure: str | None = None
        _generations[ranks] += 1
        attempt = os.getenv("TORCHELASTIC_RESTART_COUNT", "0")
        self._prefix = f"shardtensor/{attempt}/{digest.of_text(str(ranks))}/{_generations[ranks]}"

    def exchange(self, message: Any, purpose: Purpose) -> list[Any]:
        """Send a small message to all ranks, and return each rank's."""
        self.exchanges += 1
        if len(self.ranks) == 1 or self.is_fake:
            return [message] * len(self.ranks)
        body = pickle.dumps(message)
        packet = len(body).to_bytes(_LENGTH_BYTES, "little") + body
        with self._lock, internals.outside_user_modes(), self.reporting_failures(purpose):
            packets = self._all_gather(packet[:_SLOT_BYTES], _SLOT_BYTES, purpose)
            longest = max(int.from_bytes(p[:_LENGTH_BYTES], "little") for p in packets)
            if longest + _LENGTH_BYTES > _SLOT_BYTES:
                packets = self._all_gather(packet, longest + _LENGTH_BYTES, purpose)
        return [
            message if p.startswith(packet) else pickle.loads(p[_LENGTH_BYTES:]) for p in packets
        ]

    def gloo(self, name: str, purpose: Purpose) -> dist.ProcessGroupGloo:
        """A gloo group of this channel. Data has its own, so messages never queue behind it."""
        if name not in self._groups:
            store = dist.PrefixStore(f"{self._prefix}/{name}", internals.default_store())
            store.set(f"here/{self.index}", "")
            everyone = [f"here/{i}" for i in range(len(self.ranks))]

            def all_arrived() -> bool:
                time.sleep(0.002)
                return store.check(everyone)

            self._wait(all_arrived, purpose)
            limit = timedelta(seconds=max(timeout_seconds(), 60))
            self._groups[name] = dist.ProcessGroupGloo(store, self.index, len(self.ranks), limit)
        return self._groups[name]

    def collectives(self, device: torch.device) -> Any:
        """The group whose own collectives move tensors on `device`: NCCL's, for a GPU."""
        if device.type == "cpu":
            return self.gloo("data", lambda: "exchange tensor data")
        if "nccl" not in self._groups:
            store = dist.PrefixStore(f"{self._prefix}/nccl", internals.default_store())
            nccl = dist.ProcessGroupNCCL
            self._groups["nccl"] = nccl(store, self.index, len(self.ranks), nccl.Options())
        return self._groups["nccl"]

    @contextlib.contextmanager
    def reporting_failures(self, purpose: Purpose) -> Iterator[None]:
        """Turn gloo's errors into ours. After one, the ranks are out of step for good."""
        if self._failure:
            raise RankLostError(
                f"Rank {self.ranks[self.index]} cannot {purpose()}: it lost touch with the other "
                f"ranks earlier, so restart the job. The first error was:\n{self._failure}"
            )
        try:
            yield
        except ShardError as error:
            if not isinstance(error, UsageError):
                self._failure = str(error)
            raise
        except RuntimeError as error:
            self._failure = (
                f"Rank {self.ranks[self.index]} cannot {purpose()}: another rank has exited or "
                f"failed.\n  at {callsite.user_site()}\nIf that rank crashed, its own log says "
                f"why. If it only finished early: {_LONE_RANK_REMEDY}"
            )
            raise RankLostError(self._failure) from error

    def _all_gather(self, packet: bytes, size: int, purpose: Purpose) -> list[bytes]:
        mine = torch.frombuffer(bytearray(packet.ljust(size, b"\0")), dtype=torch.uint8)
        received = torch.empty(len(self.ranks), size, dtype=torch.uint8, device="cpu")
        # Gloo gives up just after we do, so that no thread is left waiting at exit.
        limit = timedelta(seconds=timeout_seconds() + 2)
        work = self.gloo("messages", purpose).allgather(list(received), mine, limit)  # type: ignore[attr-defined]

        def finished() -> bool:
            with contextlib.suppress(RuntimeError):
                work.wait(_POLL)
            return work.is_completed()

        self._wait(finished, purpose)
        work.wait()
        return [row.tobytes() for row in received.numpy()]

    def _wait(self, finished: Callable[[], bool], purpose: Purpose) -> None:
        start, limit, told = time.monotonic(), timeout_seconds(), False
        while not finished():
            waited = time.monotonic() - start
            if waited < limit and (told or waited < _NOTICE_AFTER):
                continue
            report = (
                f"Rank {self.ranks[self.index]} has waited {waited:.0f} s for the other ranks to "
                f"{purpose()}\n  at {callsite.user_site()}\n{_LONE_RANK_REMEDY} If the others are "
                f"only busy, they have {limit:g} s in all; {_TIMEOUT_VARIABLE} sets that."
            )
            if waited >= limit:
                raise RankTimeoutError(report)
            _log.warning(report)
            told = True


@atexit.register
def _close_channels() -> None:
    """Join gloo's threads while the interpreter is whole: later, one of them may abort it."""
    for channel in _channels.values():
        channel._groups.clear()
