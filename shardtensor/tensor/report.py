"""A snapshot of a rank's queue, which the ranks compare to decide how its jobs run.

A job is a queued operator. See [Note: acting alone] in `comm/rounds.py`.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from shardtensor.comm.trace import LARGE_BYTES
from shardtensor.tensor import private
from shardtensor.tensor.jobs import Job
from shardtensor.tensor.storage import Storage


class Report:
    """The jobs in a queue, each with a key that is equal on all ranks that have that job."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._jobs: list[Job] = list(queue.jobs)
        self.keys: list[int] = []
        self._unreferenced: list[Storage] = []
        self.summary = self._summarise() if self._jobs else 0

    @functools.cached_property
    def writes(self) -> int:
        return sum(len(job.written) > len(job.made) for job in self._jobs)

    def affordable(self) -> int:
        """How many jobs fit the memory budget for running alone when other ranks are slow."""
        held = min(self._queue.impatient_bytes, private.Copy.total)
        totals = itertools.accumulate(self._new_bytes(), initial=held)
        return max(sum(total <= LARGE_BYTES for total in totals) - 1, 0)

    def run_together(self, count: int, *, is_unanimous: bool) -> None:
        if count:
            self._queue.unreferenced = set(self._unreferenced if is_unanimous else ())
            self._queue.agreed = count
        self._unreferenced = []
        if is_unanimous:  # holding the jobs would keep their temporaries alive
            self._jobs = []

    def run_alone(self, count: int, *, is_by_the_clock: bool) -> None:
        if is_by_the_clock:
            self._queue.impatient_bytes += sum(itertools.islice(self._new_bytes(), count))
        for job in self._jobs[:count]:
            job.is_alone = True

    def _new_bytes(self) -> Iterator[int]:
        seen: set[Storage] = set()
        for job in self._jobs:
            new = {store for store in job.written if store.private is None} - seen
            seen |= new
            yield sum(store.numel * store.dtype.itemsize for store in new)

    def _summarise(self) -> int:
        """Compute `keys` and hash them. A storage with no number is named by the job making it."""
        names: dict[Storage, int] = {}
        repeats: dict[int, int] = {}
        keys, unreferenced, own = self.keys, [], self._queue.channel.index
        for job in self._jobs:
            parts = [job.digest, own if job.is_alone else -1]
            for store in job.stores:
                if store.private is not None:
                    parts[1] = own
                parts.append(store.number or names.get(store) or store.site or own)
            keys.append(key := hash(tuple(parts)))
            if job.made:
                repeats[key] = repeat = repeats.get(key, 0) + 1
                for at, store in enumerate(job.made):
                    names[store] = name = hash((key, repeat, at))
                    if not store.has_tensors:
                        self._unreferenced.append(store)
                        unreferenced.append(name)
        return hash((*keys, *unreferenced))
