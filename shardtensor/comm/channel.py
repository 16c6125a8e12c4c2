"""A private connection among some ranks.

Its process groups are its own, so the user's collectives cannot pair up with ours, and torch's
numbering of the user's groups does not move. Messages have a gloo group apart from the data, so
they never queue behind a transfer or wait for a GPU.
"""

import atexit
import collections
import contextlib
import functools
import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent import futures
from datetime import timedelta
from typing import Any, ClassVar, Protocol, TypeVar, cast

import torch
import torch.distributed as dist

from shardtensor import internals
from shardtensor.comm import (
    callsite,
    groups,
    handshake,
    joined,
    leaving,
    rounds,
    sections,
    signals,
    tree,
)
from shardtensor.comm.messages import Line
from shardtensor.comm.readback import DeviceNumbers
from shardtensor.comm.rounds import Party, Rounds
from shardtensor.comm.rounds import Purpose as Purpose
from shardtensor.comm.server import lingering
from shardtensor.comm.server.client import Differs
from shardtensor.comm.server.server import Server
from shardtensor.comm.server.shelf import Shelf
from shardtensor.comm.tree import Merge, Tally
from shardtensor.comm.verdicts import Stance
from shardtensor.comm.worker import Worker
from shardtensor.comm.world import Ranks
from shardtensor.errors import (
    DivergenceError,
    RankLostError,
    RankTimeoutError,
    ShardError,
    UnsupportedError,
    UsageError,
)

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)

_MARGIN_SECONDS = 0.25
_CPU = torch.device("cpu")

_LONE_RANK_REMEDY = (
    "Every rank must run this line, since each holds a part of the values. One rank may read or "
    "write alone, or run a forward under torch.no_grad(). For anything else on one rank, put its "
    "code inside `with shardtensor.gathered(..., modifier_rank=0):`, which all ranks enter."
)
_HANDLER_REMEDY = (
    "A handler interrupts each rank somewhere else, so the ranks cannot meet in one. Let it set a "
    "flag that the training loop acts on, or save there on one rank with torch.save()."
)
_OWN_COLLECTIVE_REMEDY = (
    "A rank that waits in one of the model's own collectives, such as SyncBatchNorm's, cannot "
    "serve the units that only other ranks run. If the ranks take different paths, give "
    "`shardtensor.wrap(model, units=...)` a unit that contains the whole branch, and make the "
    "module with the collective a unit."
)
_CONNECTION_REMEDY = (
    "If the ranks cannot connect, gloo may have picked the wrong network interface: set "
    "GLOO_SOCKET_IFNAME to the one that reaches the other hosts."
)
_BACKEND_REMEDY = (
    "If it is NCCL's, NCCL_DEBUG=WARN tells more. Each rank needs a GPU of its own, as from "
    'init(device="cuda") or torch.cuda.set_device(local_rank), with room for NCCL\'s buffers '
    "beside torch's cache. The ranks are now out of step, so restart the job."
)
_LOST_CONNECTION = re.compile(
    "gloo|lost touch|remote|connection|socket|timed out|timeout|aborted", re.IGNORECASE
)

_log = logging.getLogger("shardtensor")
_channels: dict[tuple[Ranks, bool], "Channel"] = {}
# In a forked process: the default group of the rank that it came from.
_inherited_world: object = object()


def channel_of(
    ranks: Ranks, like: dist.ProcessGroup | None = None, *, for_files: bool = False
) -> "Channel":
    """The channel among these global ranks, of which the caller is one.

    The one `for_files` is apart, so that a background save can use it.
    """
    channel = _channels.get((ranks, for_files))
    if channel is None or channel.world is not dist.group.WORLD:
        if channel is not None:
            channel.close()
        channel = _channels[ranks, for_files] = Channel(ranks, like, for_files)
    return channel


def meetings_among(ranks: Ranks) -> int:
    """A clock on which these ranks agree, whatever some have done alone."""
    return getattr(_channels.get((ranks, False)), "meetings", 0)


class RunningPass(Protocol):
    """A forward or backward pass of a wrapped model. See [Note: the schedule]."""

    def is_alive(self) -> bool:
        """False if an exception has ended it without a hook."""

    def before_meeting(self) -> None:
        """Bring all ranks to one place in the pass."""


class Channel:
    # Makes a channel's queue of operators. `tensor/` sets it.
    make_party: ClassVar[Callable[["Channel"], Party]]

    def __init__(self, ranks: Ranks, like: dist.ProcessGroup | None, for_files: bool) -> None:
        self.ranks, self.size = ranks, len(ranks)
        self.world: Any = dist.group.WORLD
        self._everyone = range(dist.get_world_size())
        self.like = cast(dist.ProcessGroup, like or self.world)
        self.index = ranks.index(dist.get_rank())
        # Under the fake process group nobody answers, so every peer is taken to say what we say.
        self.is_fake = dist.get_backend() == "fake"
        self.tags: collections.Counter[tuple[str, int]] = collections.Counter()
        # How many meetings there have been that needed all ranks: the same number on each.
        self.meetings = 0
        self.shelf = Shelf()
        self.party = Channel.make_party(self)
        self.rounds, self._is_for_files = Rounds(self, self.party, self.shelf), for_files
        self.server: Server | None = None
        # The thread that came to the last, backward's aside.
        self.thread = threading.get_ident()
        # Held from a meeting until its transfer has begun, since backward has several threads.
        self.lock = threading.RLock()
        self.running_pass: RunningPass | None = None
        # Whether an exception has ended an optimizer's step since the ranks last met.
        self.is_step_torn = False
        self.device_numbers = DeviceNumbers()
        # For gloo, which gives up just after `wait` does, so that no thread is left waiting.
        self.timeout = timedelta()
        self.users_timeout = groups.users_timeout(self.like)
        self._groups: dict[str, dist.ProcessGroup] = {}
        self._backends: dict[torch.device, str] = {}
        self.worker = Worker()
        self._message_group: Any = None
        # After an error of the backend or a timeout, the ranks are out of step for good.
        self.failure: str | None = None
        self._has_connected = self._expects_long_waits = False
        members = ranks if isinstance(ranks, tuple) else (*ranks[:2], self.size)
        self._name = str(tree.checksum(f"{type(ranks).__name__} {members} {for_files}"))
        self._token = secrets.token_hex(8) if self.size == 1 or self.is_fake else ""

    @property
    def is_usable(self) -> bool:
        """Whether this process can take part in a round."""
        return self.failure is None and self.world is not _inherited_world

    @property
    def advice(self) -> str:
        """What else may explain that the ranks differ or wait."""
        return joined.advice(self.ranks)

    @property
    def is_interrupted(self) -> bool:
        """Whether an exception, such as Ctrl-C's, has left a pass, a step or a transfer half done.

        The script may be about to save, and the other ranks may never come to finish that.
        """
        is_pass_left = self.running_pass is not None and not self.running_pass.is_alive()
        return is_pass_left or self.is_step_torn or self.failure is not None

    def combine(self, value: T, merge: Merge, purpose: Purpose) -> T:
        """Meet the other ranks, and return all their values merged, in the order of the ranks."""
        return self.meet(lambda: value, merge, purpose)

    def meet(self, say: Callable[[], T], merge: Merge, purpose: Purpose) -> T:
        """The same for a value that depends on the queue, and is made again if that has run."""
        if self._is_for_files or self.size == 1:
            return self._talk(say(), merge, None, purpose)
        with self.lock:
            self._prepare_to_meet(purpose)
            result = self.rounds.meet(say, merge, purpose)
            self.thread = self.thread if internals.in_backward() else threading.get_ident()
            self._has_connected, self.is_step_torn = True, False
            sections.note_meeting()
            return result

    def decide(self, value: T, merge: Merge, conclude: Callable[[T], Any], purpose: Purpose) -> Any:
        """For files: merge the values on the first rank, and return what it concludes of them."""
        with self.expecting_long_waits():
            return self._talk(value, merge, conclude, purpose)

    def connect(self, purpose: Purpose) -> None:
        """No server speaks for a rank before the first meeting, so the first always needs all."""
        if not (self._has_connected or self.is_fake):
            self.combine(None, tree.first_given, purpose)

    def line(self) -> Any:
        """Where this rank talks in a round."""
        if self.is_fake:
            return Line(None, self.ranks[:1], 0, self.timeout)
        return Line(self._message_group, self.ranks, self.index, self._set_timeout())

    def meetings_elsewhere(self) -> Iterable[tuple[Ranks, int]]:
        """For each other channel, how many of its meetings this rank has come to."""
        counts: dict[Ranks, int] = {self._everyone: 0}
        for (ranks, for_files), other in list(_channels.items()):
            if not for_files:
                counts[ranks] = other.meetings + (other.rounds.stance is Stance.NEEDS_ALL)
        return ((ranks, count) for ranks, count in counts.items() if ranks != self.ranks)

    def exchange(self, message: H, purpose: Purpose) -> Tally[H]:
        return Tally(self.combine(self.say(message), tree.merge_runs, purpose))

    def say(self, message: H) -> dict[H, tuple[tuple[int, int], ...]]:
        """This rank's part of a `Tally`."""
        return {message: ((0, self.size) if self.is_fake else (self.index, self.index + 1),)}

    def is_bystander(self) -> bool:
        """Whether this is a signal handler, or a thread other than the one that trains."""
        is_other = self.thread != threading.get_ident() and self.server is not None
        return (is_other and not internals.in_backward()) or signals.in_handler()

    def backend(self, device: torch.device) -> str:
        if device not in self._backends:
            self._backends[device] = groups.backend_for(self.like, device)
        return self._backends[device]

    def data_group(
        self, device: torch.device, purpose: Purpose, *, lazy: bool
    ) -> dist.ProcessGroup:
        """The group that moves tensors on `device`. All ranks ask for it first at one point."""
        self._shake_hands(purpose)
        return self._group("cpu" if self.backend(device) == "gloo" else device.type, device, lazy)

    def spare_host_group(self, purpose: Purpose) -> dist.ProcessGroup:
        """A gloo group in which we send nothing. All ranks ask for it first at one point."""
        self._shake_hands(purpose)
        return self._group("spare", _CPU, lazy=True)

    def wait(self, job: Callable[[], T], purpose: Purpose) -> T:
        """Run a job that blocks in gloo on another thread, so that this one can report a stall."""
        self._set_timeout()
        return self.wait_for(self.worker.submit(job), purpose)

    def wait_for(self, future: "futures.Future[T]", purpose: Purpose) -> T:
        usual = groups.timeout_seconds(self.users_timeout)
        start, limit = time.monotonic(), min(usual, leaving.patience.get())
        for patience in sorted({min(rounds.NOTICE_AFTER, limit), limit}):
            with contextlib.suppress(futures.TimeoutError), sections.waiting():
                result = future.exception(start + patience - time.monotonic())
                if result is None or time.monotonic() < start + limit:
                    return future.result()
            if limit < usual:
                raise RankTimeoutError(
                    f"After an error on rank {self.ranks[self.index]}, the other ranks did not "
                    f"come within {limit:g} s to {purpose()}, so it has left without them."
                )
            remedy = _OWN_COLLECTIVE_REMEDY if self.running_pass else _LONE_RANK_REMEDY
            report = (
                f"Rank {self.ranks[self.index]} has waited {patience:.0f} s for the other ranks to "
                f"{purpose()}\n  at {callsite.user_site()}\n{self.advice}{remedy} If the others "
                f"are only busy, they have {limit:g} s in all; {groups.TIMEOUT_VARIABLE} sets that."
                + f" {_CONNECTION_REMEDY}"
                * (not self._has_connected)
            )
            if patience < limit and not self._expects_long_waits:
                _log.warning(report)
        raise RankTimeoutError(report)

    @contextlib.contextmanager
    def reporting_failures(
        self, purpose: Purpose, stage: str = "meet to", *, needs_rounds: bool = True
    ) -> Iterator[None]:
        """Turn the backend's errors into ours. After one, the ranks are out of step for good.

        The block also has its purpose as a name in torch's profiler.
        """
        rank = self.ranks[self.index]
        if self.world is _inherited_world:
            raise UnsupportedError(
                f"A process that was forked from rank {rank} cannot {purpose()}: only the rank "
                "itself can reach the others. If this is a DataLoader's worker, use the model in "
                "the training loop, or give the worker a plain model."
            )
        if self.failure and needs_rounds:
            raise RankLostError(
                f"Rank {rank} cannot {purpose()}: it lost touch with the other ranks earlier, so "
                f"restart the job. The first error was:\n{self.failure}"
            )
        try:
            if internals.is_profiling():
                with torch.profiler.record_function(f"shardtensor: {stage} {purpose()}"):
                    yield
            else:
                yield
        except (UsageError, DivergenceError, Differs):
            raise
        except BaseException as error:
            if isinstance(error, ShardError | torch.OutOfMemoryError) or not isinstance(
                error, RuntimeError
            ):
                self.give_up(error)
                raise
            if not _is_from_another_rank(error):
                self.failure = (
                    f"Rank {rank} cannot {purpose()}, because of an error of its own: {error}\n  "
                    f"at {callsite.user_site()}\n{_BACKEND_REMEDY}"
                )
                raise ShardError(self.failure) from error
            self.failure = (
                f"Rank {rank} cannot {purpose()}: another rank has exited or failed.\n  at "
                f"{callsite.user_site()}\nThe backend says: {error}\nIf that rank crashed, its "
                f"own log says why. If it only finished early: {_LONE_RANK_REMEDY}"
                + f" {_CONNECTION_REMEDY}"
                * (not self._has_connected)
            )
            raise RankLostError(self.failure) from error

    @contextlib.contextmanager
    def expecting_long_waits(self) -> Iterator[None]:
        """Say nothing of a wait until it times out, as when another rank writes a file."""
        before, self._expects_long_waits = self._expects_long_waits, True
        try:
            yield
        finally:
            self._expects_long_waits = before

    def give_up(self, error: BaseException) -> None:
        """Note that an exchange was left half done."""
        self.failure = self.failure or f"{type(error).__name__}: {error}"

    def close(self) -> None:
        self._groups.clear()
        if self.server is not None:
            self.server.stop()
        self._message_group = self.server = None
        self.worker.stop(4 * _MARGIN_SECONDS)

    def _shake_hands(self, purpose: Purpose) -> None:
        """Find the name under which this channel's groups connect. See [Note: stale keys]."""
        if not self._token:
            store, place = internals.default_store(), (self._name, self.index, self.size)
            self._token = self.wait(
                lambda: handshake.fresh_token(store, *place, self.timeout.total_seconds()), purpose
            )

    def _group(self, name: str, device: torch.device, lazy: bool) -> dist.ProcessGroup:
        if name not in self._groups:
            group = groups.new_group(
                f"shardtensor.{self._token}.{name}", self.ranks, self.like, device, lazy=lazy
            )
            if self.backend(device) != "gloo":
                # NCCL connects in its first collective, and sends between some ranks need that.
                dist.all_reduce(torch.zeros(1, device=device), group=group)
            self._groups[name] = group
        return self._groups[name]

    def _set_timeout(self) -> timedelta:
        limit = min(groups.timeout_seconds(self.users_timeout), leaving.patience.get())
        self.timeout = timedelta(seconds=limit + _MARGIN_SECONDS)
        return self.timeout

    def _prepare_to_meet(self, purpose: Purpose) -> None:
        if self.running_pass is None:
            signals.look_for_handlers()
        if signals.in_handler():
            raise UnsupportedError(f"A signal handler cannot {purpose()}. {_HANDLER_REMEDY}")
        if self.is_fake or (self._message_group is not None and self.is_usable):
            return
        with self.reporting_failures(purpose):
            self._shake_hands(purpose)
            store = dist.PrefixStore(f"shardtensor/{self._token}/rounds", internals.default_store())
            seconds = groups.timeout_seconds(self.users_timeout)
            self._message_group = groups.private_gloo_group(store, self.index, self.size, seconds)
            if not self._is_for_files:
                self.server = Server(self, self._token)
                lingering.plan_to_stay(_channels.values())

    def _talk(self, value: Any, merge: Merge, conclude: Any, purpose: Purpose) -> Any:
        """A meeting on a channel that has no shards."""
        with self.lock:
            if self.size > 1 and not self.is_fake:
                self._prepare_to_meet(purpose)
                with self.reporting_failures(purpose):
                    value = self.wait(
                        functools.partial(self.line().talk, value, merge, conclude), purpose
                    )
                self._has_connected = True
            elif conclude:
                value = conclude(value)
            self.meetings += 1
            return value


def _is_from_another_rank(error: RuntimeError) -> bool:
    """Gloo raises plain errors, and NCCL one class for all causes, so only their words tell."""
    is_network = isinstance(error, dist.DistNetworkError | dist.DistStoreError)
    return is_network or bool(_LOST_CONNECTION.search(str(error)))


def _after_fork() -> None:
    global _inherited_world
    _inherited_world = dist.group.WORLD or _inherited_world


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@atexit.register
def _close_channels() -> None:
    """Let go of the groups while the interpreter is whole: later, gloo's threads may abort it."""
    lingering.stay_if_planned()
    for channel in _channels.values():
        if channel.world is not _inherited_world:
            channel.close()
