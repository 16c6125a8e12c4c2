"""A channel: shardtensor's own connection among a set of ranks.

On it the ranks hold meetings, in which all of them exchange and merge a small value (see
[Note: agreement] in `agreement.py`), and move tensor data. A `purpose` argument returns what the
ranks are doing, as words for an error message.

A channel has its own process groups, so the user's collectives cannot pair up with ours, and
torch's numbering of the user's groups does not change. Meetings use a separate gloo group from the
data, so they never queue behind a transfer or wait for a GPU.
"""

import collections
import contextlib
import functools
import logging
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
    failures,
    groups,
    handshake,
    joined,
    leaving,
    rounds,
    sections,
    signals,
    tree,
    world,
)
from shardtensor.comm.messages import Endpoint
from shardtensor.comm.readback import DeviceNumbers
from shardtensor.comm.rounds import OperatorQueue, Rounds
from shardtensor.comm.rounds import Purpose as Purpose
from shardtensor.comm.server import lingering
from shardtensor.comm.server.client import Differs
from shardtensor.comm.server.registry import ShardRegistry
from shardtensor.comm.server.server import Server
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

_HANDLER_REMEDY = (
    "A handler interrupts each rank somewhere else, so the ranks cannot meet in one. Let it set a "
    "flag that the training loop acts on, or save there on one rank with torch.save()."
)

_log = logging.getLogger("shardtensor")
_channels: dict[tuple[Ranks, bool], "Channel"] = {}
lingering.close_at_exit(_channels.values())


def channel_of(
    ranks: Ranks, like: dist.ProcessGroup | None = None, *, for_files: bool = False
) -> "Channel":
    """The channel among these global ranks, of which the caller is one.

    `for_files` gives a second channel, which a background save can use while training goes on.
    """
    channel = _channels.get((ranks, for_files))
    if channel is None or channel.world is not dist.group.WORLD:
        if channel is not None:
            channel.close()
        channel = _channels[ranks, for_files] = Channel(ranks, like, for_files)
    return channel


def meetings_among(ranks: Ranks) -> int:
    """How many meetings these ranks have held. It is equal on all, whatever some did alone."""
    return getattr(_channels.get((ranks, False)), "meetings", 0)


class RunningPass(Protocol):
    """A wrapped model's forward or backward. See [Note: the schedule] in `running_pass.py`."""

    def is_alive(self) -> bool:
        """False if an exception has ended the pass without running our hooks."""

    def before_meeting(self) -> None:
        """Bring all ranks to the same place in the pass."""


class Channel:
    # Makes the channel's `queue`, its queue of operators. `tensor/queue.py` sets this.
    make_queue: ClassVar[Callable[["Channel"], OperatorQueue]]

    def __init__(self, ranks: Ranks, like: dist.ProcessGroup | None, for_files: bool) -> None:
        self.ranks, self.size = ranks, len(ranks)
        self.world: Any = dist.group.WORLD
        self._everyone = range(dist.get_world_size())
        self.like = cast(dist.ProcessGroup, like or self.world)
        self.index = ranks.index(dist.get_rank())
        # Under the fake process group nobody answers, so every peer is assumed to send our value.
        self.is_fake = dist.get_backend() == "fake"
        # How many sends and receives there have been with each peer, for gloo's message tags.
        self.tags: collections.Counter[tuple[str, int]] = collections.Counter()
        # How many meetings all ranks have come to. Reads are not counted.
        self.meetings = 0
        self.registry = ShardRegistry()
        self.queue = Channel.make_queue(self)
        self.rounds, self._is_for_files = Rounds(self, self.queue, self.registry), for_files
        self.server: Server | None = None
        # The thread that came to the last meeting, not counting meetings inside backward.
        self.thread = threading.get_ident()
        # Held from a meeting until its transfer has begun, since backward has several threads.
        self.lock = threading.RLock()
        self.running_pass: RunningPass | None = None
        # Whether an exception has ended an optimizer's step since the ranks last met.
        self.is_step_interrupted = False
        self.device_numbers = DeviceNumbers()
        # Gloo's timeout. It is just longer than that of `wait`, so that no thread is left blocked.
        self.timeout = timedelta()
        self.users_timeout = groups.users_timeout(self.like)
        self._groups: dict[str, dist.ProcessGroup] = {}
        self._backends: dict[torch.device, str] = {}
        self.worker = Worker()
        self._message_group: Any = None
        # The first backend error or timeout. After one, the ranks are out of step for good.
        self.failure: str | None = None
        self._has_connected = self._expects_long_waits = False
        members = ranks if isinstance(ranks, tuple) else (*ranks[:2], self.size)
        self._name = str(tree.checksum(f"{type(ranks).__name__} {members} {for_files}"))
        self._token = secrets.token_hex(8) if self.size == 1 or self.is_fake else ""

    @property
    def is_usable(self) -> bool:
        """Whether this process can still meet the others: nothing has failed, and it is no fork."""
        return self.failure is None and self.world is not world.inherited_group

    @property
    def advice(self) -> str:
        """A hint for error messages, if `Join` may explain why the ranks differ or wait."""
        return joined.advice(self.ranks)

    @property
    def is_interrupted(self) -> bool:
        """Whether an exception, such as Ctrl-C's, has left a pass, a step or a transfer half done.

        The script may be about to save, and the other ranks may never come to finish that.
        """
        is_pass_left = self.running_pass is not None and not self.running_pass.is_alive()
        return is_pass_left or self.is_step_interrupted or self.failure is not None

    def combine(self, value: T, merge: Merge, purpose: Purpose) -> T:
        """Meet the other ranks, and return all their values merged, in the order of the ranks."""
        return self.meet(lambda: value, merge, purpose)

    def meet(self, say: Callable[[], T], merge: Merge, purpose: Purpose) -> T:
        """Like `combine`, for a value that depends on queued operators. `say` may run again."""
        if self._is_for_files or self.size == 1:
            return self._meet_without_queue(say(), merge, None, purpose)
        with self.lock:
            self._prepare_to_meet(purpose)
            result = self.rounds.meet(say, merge, purpose)
            self.thread = self.thread if internals.in_backward() else threading.get_ident()
            self._has_connected, self.is_step_interrupted = True, False
            sections.note_meeting()
            return result

    def decide(self, value: T, merge: Merge, conclude: Callable[[T], Any], purpose: Purpose) -> Any:
        """On a channel `for_files`: return `conclude(merged values)`, run on the first rank."""
        with self.expecting_long_waits():
            return self._meet_without_queue(value, merge, conclude, purpose)

    def connect(self, purpose: Purpose) -> None:
        """Hold the first meeting, if there has been none. The shard servers start only then."""
        if not (self._has_connected or self.is_fake):
            self.combine(None, tree.first_given, purpose)

    def endpoint(self) -> Any:
        """This rank's end of the gloo group that carries the meetings."""
        if self.is_fake:
            return Endpoint(None, self.ranks[:1], 0, self.timeout)
        return Endpoint(self._message_group, self.ranks, self.index, self._set_timeout())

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
        """`message` as this rank's entry in a `Tally`."""
        return {message: ((0, self.size) if self.is_fake else (self.index, self.index + 1),)}

    def is_handler_or_other_thread(self) -> bool:
        """Whether the caller is a signal handler, or a thread other than the one that trains."""
        is_other = self.thread != threading.get_ident() and self.server is not None
        return (is_other and not internals.in_backward()) or signals.in_handler()

    def backend(self, device: torch.device) -> str:
        if device not in self._backends:
            self._backends[device] = groups.backend_for(self.like, device)
        return self._backends[device]

    def data_group(
        self, device: torch.device, purpose: Purpose, *, lazy: bool
    ) -> dist.ProcessGroup:
        """The group that moves tensors on `device`. All ranks must make the first call together."""
        self._shake_hands(purpose)
        return self._group("cpu" if self.backend(device) == "gloo" else device.type, device, lazy)

    def spare_host_group(self, purpose: Purpose) -> dist.ProcessGroup:
        """A gloo group that we never send on. All ranks must make the first call together."""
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
            report = failures.describe_stall(
                self.ranks[self.index],
                purpose(),
                patience,
                limit,
                self.advice,
                is_in_pass=bool(self.running_pass),
                has_connected=self._has_connected,
            )
            if patience < limit and not self._expects_long_waits:
                _log.warning(report)
        raise RankTimeoutError(report)

    @contextlib.contextmanager
    def reporting_failures(
        self, purpose: Purpose, stage: str = "meet to", *, needs_rounds: bool = True
    ) -> Iterator[None]:
        """Turn the backend's errors in the block into ours, and record them in `failure`.

        After a failure, a block that `needs_rounds` (of messages among all ranks) is refused. The
        block is also labelled with its purpose in torch's profiler.
        """
        rank = self.ranks[self.index]
        if self.world is world.inherited_group:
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
            kind, self.failure = failures.diagnose(
                error, rank, purpose(), has_connected=self._has_connected
            )
            raise kind(self.failure) from error

    @contextlib.contextmanager
    def expecting_long_waits(self) -> Iterator[None]:
        """Do not warn of long waits in the block, as when another rank writes a file."""
        before, self._expects_long_waits = self._expects_long_waits, True
        try:
            yield
        finally:
            self._expects_long_waits = before

    def give_up(self, error: BaseException) -> None:
        """Record that `error` has left an exchange half done, so the ranks are out of step."""
        self.failure = self.failure or f"{type(error).__name__}: {error}"

    def close(self) -> None:
        self._groups.clear()
        if self.server is not None:
            self.server.stop()
        self._message_group = self.server = None
        self.worker.stop(4 * _MARGIN_SECONDS)

    def _shake_hands(self, purpose: Purpose) -> None:
        """Agree on the token that names our groups. See [Note: stale keys] in `handshake.py`."""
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

    def refuse_in_handler(self, purpose: Purpose) -> None:
        """A signal handler may have interrupted a collective, and must not start or finish any."""
        if self.running_pass is None:
            signals.look_for_handlers()
        if signals.in_handler():
            raise UnsupportedError(f"A signal handler cannot {purpose()}. {_HANDLER_REMEDY}")

    def _prepare_to_meet(self, purpose: Purpose) -> None:
        self.refuse_in_handler(purpose)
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

    def _meet_without_queue(self, value: Any, merge: Merge, conclude: Any, purpose: Purpose) -> Any:
        """A meeting on a channel `for_files` or of one rank, where no operators are queued."""
        with self.lock:
            if self.size > 1 and not self.is_fake:
                self._prepare_to_meet(purpose)
                with self.reporting_failures(purpose):
                    value = self.wait(
                        functools.partial(self.endpoint().combine, value, merge, conclude), purpose
                    )
                self._has_connected = True
            elif conclude:
                value = conclude(value)
            self.meetings += 1
            return value
