"""A mesh's queue of jobs: operators that wait until it is known whether all ranks called them.

To *settle* the queue is to compare it with the other ranks' in a round of messages, and then run
its jobs: on the shards if all ranks have them, or else alone, on private whole copies. Nothing is
queued in a forward or backward pass, or in a section (code that all ranks must run alike, such as
`init()` or an optimizer's step). See [Note: acting alone] in `comm/rounds.py`, which also explains
the shard server.
"""

import collections
import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.comm import callsite, joined, sections, signals, trace
from shardtensor.comm.agreement import agree
from shardtensor.comm.channel import Channel
from shardtensor.comm.trace import LARGE_BYTES
from shardtensor.comm.verdicts import Stance
from shardtensor.deferred.settings import Settings
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import digest, private, remote, scope, transfer
from shardtensor.tensor.base import Place, Sharded
from shardtensor.tensor.jobs import Job
from shardtensor.tensor.operands import replace, tensors_in
from shardtensor.tensor.report import Report
from shardtensor.tensor.storage import NO_JOB_YET, Storage, running
from shardtensor.tensor.streams import Queued, Streams
from shardtensor.tensor.write_checks import read_write_checks

# The queue is settled at this length, since a round in which the ranks differ sends all of it.
_MOST_JOBS = 4096
_COPY = torch.ops.aten.copy_.default


class Queue:
    all: ClassVar["weakref.WeakSet[Queue]"] = weakref.WeakSet()

    def __init__(self, channel: Channel) -> None:
        self.channel, self.registry = channel, channel.registry
        self.copies, self.streams = private.Copies(channel), Streams()
        # Held to change the queue or to run a job, which the shard server's threads may do too.
        self.lock = threading.RLock()
        self.jobs: collections.deque[Job] = collections.deque()
        # How many jobs at the front all ranks have, and the serial of the last job that has run.
        self.agreed = self.done = 0
        # Storages that the agreed jobs make, but that no rank has a tensor on any more.
        self.unreferenced: set[Storage] = set()
        # The bytes that queued jobs keep alive, and the bytes of the private copies made since the
        # last step only because other ranks were slow.
        self._held_bytes = self.impatient_bytes = 0
        self._serials = itertools.count(1)
        # The `copying.SaverCopy` objects, which the next optimizer step releases.
        self.saver_copies: weakref.WeakSet[Any] = weakref.WeakSet()
        Queue.all.add(self)

    # What the rules call

    def is_together(self) -> bool:
        """Whether all ranks must be making this call. If so, get ready to change shards at once."""
        if running.job is not None:
            return True
        scope.recover()
        channel, section = self.channel, sections.current()
        if section is None and not internals.in_backward():
            if (
                channel.running_pass is None
                or channel.is_handler_or_other_thread()
                or channel.is_interrupted
            ):
                return False
        elif signals.in_handler():
            return False
        if (
            section is not None
            and section.optimizer is not None
            and channel not in section.channels
        ):
            self._meet_for_step(section)
        if self.jobs:
            self.settle_all(Stance.NEEDS_QUEUE)
        if section is not None and self.streams.device is not None:
            section.at_end[self.streams.note_writes] = None
        return True

    def admit(self, store: Storage) -> None:
        """Give a new storage its number on all ranks: now, or once all have its first job."""
        if store.device.type != "cpu":
            self.streams.device = store.device
        if self.is_together():
            self.give_number(store)
            store.section = sections.current()
        else:
            store.site, store.last_writer, store.last_use = (
                callsite.stack_hash(),
                NO_JOB_YET,
                NO_JOB_YET,
            )

    def give_number(self, store: Storage) -> None:
        store.number = self.registry.add(store, store.digest.identity)

    def add(
        self, job: Job, *, overwrites: bool = False, releases: int = 0, at_once: bool = False
    ) -> None:
        """Queue a job, and settle the queue if `at_once` or if it holds too much.

        `overwrites` says that the job replaces all values of what it writes to. `releases` is the
        number of bytes that running it will free.
        """
        is_private, device = False, None
        for store in job.stores:
            has_checks = store.source_has_changed or store.pending_work or store.write_checks
            if has_checks and not (store.last_writer or (overwrites and store in job.written)):
                read_write_checks(store, job.may_wait)
                store.require_current()
            if store.private is not None:
                is_private = True
            if store.is_exposed and store.is_held_by_user:
                at_once = True
            if self.streams.device is not None and store.device.type != "cpu":
                device = store.device
        if is_private or self.channel.is_handler_or_other_thread():
            return self._run_at_once(job)
        for store in job.written:
            store.digest.count_write()
        if job.plain:
            releases += job.plain_bytes
            device = next((t.device for t in job.plain if not t.is_cpu), device)
        at_once = at_once or self._held_bytes + releases > LARGE_BYTES
        if job.plain and not at_once:
            job.copy_operands()
        if device is not None:
            job.queued, self.streams.device = Queued.now(device), device
        with self.lock:
            job.serial = serial = next(self._serials)
            for store in job.stores:
                store.last_use = serial
            for store in job.written:
                store.last_writer = serial
            self.jobs.append(job)
            self._held_bytes += releases
        if at_once or len(self.jobs) >= _MOST_JOBS:
            self.settle_all(Stance.NEEDS_QUEUE)

    def settle(self, store: Storage, *, to_write: bool) -> None:
        """Run the queued jobs that write to `store` or, with `to_write`, that use it at all."""
        if store.last_writer == NO_JOB_YET and self.is_together():
            store.last_writer = store.last_use = 0
            self.give_number(store)
        elif store.last_writer == NO_JOB_YET:
            self.add(empty_job(store))

        def needed() -> int:
            last = store.last_use if to_write else store.last_writer
            return min(last - self.done, len(self.jobs)) if last > 0 else 0

        if needed():
            stance = Stance.NEEDS_VALUE if remote.is_read() else Stance.NEEDS_QUEUE
            self._settle(stance, needed, lambda: f"compute {store.describe()}")

    def settle_all(self, stance: Stance) -> None:
        if self.jobs and running.job is None:
            self._settle(stance, lambda: len(self.jobs), lambda: "run its queued operators")

    def note_move(self, nbytes: int) -> None:
        """Count bytes that a queued job moves off a device, and settle once they are many."""
        self._held_bytes += nbytes
        if self._held_bytes > LARGE_BYTES:
            self.settle_all(Stance.NEEDS_QUEUE)

    def writes_weights(self) -> bool:
        """Whether any queued job writes to a storage that a wrapped model gathers."""
        return any(store.membership for job in list(self.jobs) for store in job.written)

    # What the rounds and the shard server call

    def report(self) -> Report:
        return Report(self)

    def private_copy_state(self) -> int:
        return self.copies.private_copy_state()

    def shard_equal_copies(self, *, is_forced: bool) -> None:
        self.copies.shard_equal_copies(is_forced=is_forced)

    def prepare_thread(self) -> None:
        """Set a new thread's device. Otherwise restoring its stream opens a context on device 0."""
        if (device := self.streams.device) is not None:
            torch.accelerator.set_device_index(device.index)

    def run_agreed(self, *, have_all_met: bool = False) -> None:
        """Run the jobs at the front that all ranks have, on the shards.

        `have_all_met` means that all ranks have just met, so none is blocked in another collective.
        """
        if not self.jobs or running.job is not None:
            return
        with self.lock:
            if not self.agreed:
                return
            try:
                with internals.as_in_dispatch():
                    while self.agreed:
                        self._run_on_shards(self.jobs[0], have_all_met)
                        self.agreed -= 1
                        self._finish()
            except BaseException as error:
                self.channel.give_up(error)
                raise
            finally:
                running.job = None
            if have_all_met:
                self.streams.note_writes()

    def advance(self) -> None:
        """On the script's thread, run jobs from the front for as long as it is decided how."""
        self.run_agreed()
        while self.jobs:
            with self.lock:
                job = self.jobs[0] if self.jobs and not self.agreed else None
            if job is None or not (job.is_alone or any(s.private is not None for s in job.stores)):
                return
            job.is_alone = True
            wholes = self._fetch(job)
            with self.lock:
                if not (self.jobs and self.jobs[0] is job):  # a signal handler has run it
                    continue
                try:
                    self._run_on_wholes(job, wholes)
                finally:
                    self._finish()
            self._drop_restored(job)

    # Running

    def _settle(self, stance: Stance, needed: Any, purpose: Any) -> None:
        channel = self.channel
        signals.look_for_handlers()
        with contextlib.nullcontext() if channel.is_handler_or_other_thread() else channel.lock:
            channel.connect(purpose)
            channel.rounds.settle(stance, needed, purpose)

    def _meet_for_step(self, section: sections.Section) -> None:
        """Wait for all ranks before a step, and raise if a rank has changed its operands alone.

        The wait keeps a rank from updating shards that another rank is still reading.
        """
        channel, optimizer = self.channel, section.optimizer
        section.channels.add(channel)
        for memory in list(self.saver_copies):
            memory.release()
        if channel.running_pass is not None or internals.in_backward():
            return
        if (tell := joined.teller(channel.ranks)) is not None:
            tell(optimizer)

        def stepped() -> Iterator[Any]:
            groups = optimizer.param_groups if self.copies else ()
            for parameter in (p for group in groups for p in group["params"]):
                if (gradient := internals.get_grad(parameter)) is not None:
                    state = optimizer.state.get(parameter)
                    yield from tensors_in(
                        (parameter, gradient), state if isinstance(state, dict) else {}
                    )

        with internals.without_torch_functions():
            agree(channel, "step an optimizer", differences=lambda: private.differences(stepped()))
            private.note_agreement(stepped())
        self.impatient_bytes = 0

    def _finish(self) -> None:
        job = self.jobs[0]
        for store in job.stores:
            if store.last_use == job.serial:
                store.last_use = 0
            if store.last_writer == job.serial:
                store.last_writer = 0
        self.jobs.popleft()
        self.done = job.serial
        if not self.jobs:
            self._held_bytes = 0

    def _run_on_shards(self, job: Job, have_all_met: bool) -> None:
        running.job = job
        for store in job.made:
            if store in self.unreferenced:
                self.unreferenced.remove(store)
            elif store.number is None:
                self.give_number(store)
        if job.queued is None and job.settings == Settings.now():
            job.on_shards(job.args, job.kwargs, job.history())
            return
        with contextlib.ExitStack() as stack:
            stack.enter_context(job.settings.restored(with_dtype=True))
            if job.queued is not None:
                stack.enter_context(self.streams.running(job.queued, have_all_met=have_all_met))
            job.on_shards(job.args, job.kwargs, job.history())
        for store in job.stores if job.queued is not None and not have_all_met else ():
            if (local := store.own_buffer) is not None and not local.is_cpu:
                local.record_stream(job.queued.stream)  # type: ignore[union-attr]

    def _run_at_once(self, job: Job) -> None:
        """Run a job that no other rank can have, after only the queued jobs that it depends on."""
        for store in job.stores:
            if store.last_writer != NO_JOB_YET:
                store.settle(to_write=store in job.written)
        wholes = self._fetch(job)
        with self.lock:
            self._run_on_wholes(job, wholes)
            for store in job.made:
                store.last_writer = store.last_use = 0
        self._drop_restored(job)

    def _fetch(self, job: Job) -> dict[Storage, Tensor] | None:
        """Return the job's operands whole, or None if nothing refers to its results any more."""
        is_unreferenced = (s.number is None and s.last_use == job.serial for s in job.written)
        if job.written and all(is_unreferenced) and not any(s.has_tensors for s in job.written):
            return None
        wholes, stores = {}, dict.fromkeys(job.stores if job.written else ())
        with internals.outside_user_modes():
            for store in stores:
                if store.private is not None:
                    wholes[store] = store.private.values
                elif store.number is None and store in job.made:
                    wholes[store] = store.allocate(store.numel)
                else:
                    wholes[store] = transfer.fetch_shards(store, job.op)
        return wholes

    def _run_on_wholes(self, job: Job, wholes: dict[Storage, Tensor] | None) -> None:
        def resolve(place: Place) -> Any:
            return layout.view_in(place._window, wholes[place._store]) if wholes else place

        if wholes is None:
            return
        with internals.as_in_dispatch(), job.settings.restored(with_dtype=True):
            if job.queued is not None:
                current = torch.accelerator.current_stream(job.queued.stream.device)
                current.wait_event(job.queued.event)
            held = private.Copy.total
            for store in job.written:
                if store.private is None:
                    checksum = None if store.number is None else digest.of_values(wholes[store])
                    self.copies.add(store, wholes[store], checksum)
                store.private.last_write = private.describe_write(job.op, job.position)
                store.digest.count_write()
            with internals.resolving_lazy_bits():
                args, kwargs = replace(Place, resolve, job.args, job.kwargs)
                values = job.on_wholes(*args, **kwargs)  # type: ignore[operator]
                listed = values if isinstance(values, list) else [values]
                for result, value in zip(job.results, listed, strict=False):
                    resolve(result).copy_(value)
        if private.Copy.total > max(held, LARGE_BYTES):
            trace.note_private_copies(callsite.Site(*job.position))

    def _drop_restored(self, job: Job) -> None:
        """Drop private copies that `copy_` restored. Other writes are checked before training."""
        for store in job.written if job.op is _COPY else ():
            self.copies.drop_if_restored(store)


def queue_for(store: Storage, args: Args = (), kwargs: Kwargs | None = None) -> Queue | None:
    """Return the queue in which a write to `store` must wait, or None to write at once."""
    queue = store.queue
    if queue is None or store.whole is not None:
        return None
    if not queue.is_together():
        return queue
    if queue.copies.stores:
        private.require_same([t for t in tensors_in(args, kwargs) if isinstance(t, Sharded)])
    return None


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Mark a block or function that all ranks must run, so that its operators are not queued."""
    scope.recover()
    if sections.current() is None:
        _settle_all_queues()
    with sections.Section():
        yield


def _settle_all_queues() -> None:
    for queue in list(Queue.all):
        channel = queue.channel
        if (
            queue.jobs
            and channel.world is dist.group.WORLD
            and not channel.is_handler_or_other_thread()
        ):
            queue.settle_all(Stance.NEEDS_QUEUE)


def empty_job(store: Storage) -> Job:
    return Job("empty", (Place.of_all(store),), {}, (), _nothing, _nothing)


def _nothing(*_: object, **__: object) -> None:
    pass


Channel.make_queue = staticmethod(Queue)
# A forked process cannot reach the other ranks. Settle first, so it can save private copies.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_settle_all_queues)
