"""Jobs: operators that make or write shards, queued until it is known if all ranks called them.

A job runs once: on the shards if all ranks have it, and otherwise on whole tensors on this rank
alone. It runs later than it was called, so it holds its own copy of each plain operand. See
[Note: acting alone] in `comm/rounds.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardtensor.comm import callsite
from shardtensor.deferred.settings import Settings
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import digest
from shardtensor.tensor.base import Place, Placed, Sharded
from shardtensor.tensor.operands import is_device_number, replace, snapshot, span_of
from shardtensor.tensor.storage import NO_JOB_YET, Storage
from shardtensor.tensor.streams import Queued

# Runs a job on shards. It gets the arguments, with a `Place` for each sharded one, and their hash.
OnShards = Callable[[Args, Kwargs, int], object]
# Runs a job on this rank alone. It gets the arguments as whole, plain tensors.
OnWholes = Callable[..., Any]


class Job:
    serial = 0
    # True once it is decided that this rank runs the job without the others.
    is_alone = False
    queued: Queued | None = None

    def __init__(
        self,
        op: object,
        args: Args,
        kwargs: Kwargs,
        written: Sequence[Storage],
        on_shards: OnShards,
        on_wholes: OnWholes | None = None,
        *,
        results: Sequence[Sharded] = (),
        operand_digest: int | None = None,
        may_wait: bool = True,
    ) -> None:
        """`on_wholes` defaults to `op`. Its return values are copied to the new `results`.

        The ranks compare jobs by a hash that includes the values of plain operands, or
        `operand_digest` in their place. Reading a number on a device makes the host wait, so such
        numbers are left out unless `may_wait` is true.
        """
        self.may_wait = may_wait
        self.op, self.on_shards, self.on_wholes = op, on_shards, on_wholes or op
        self.position, self.settings = callsite.user_position(4), Settings.now()
        # The storages of the sharded arguments and results, in order, and the plain operands.
        self.stores: list[Storage] = []
        self.plain: list[Tensor] = []
        parts: list[int] = [digest.of_name(op)]
        places: dict[int, Place] = {}
        self.args = tuple(self._capture(args, places, parts))
        self.kwargs = dict(zip(kwargs, self._capture(kwargs.values(), places, parts), strict=True))
        self.results = self._capture(results, places, parts) if results else ()
        if operand_digest is None:
            compared = (t for t in self.plain if may_wait or not is_device_number(t))
            operand_digest = hash(tuple(hash((digest.of_argument(t), t.shape)) for t in compared))
        # A hash of the operator and its arguments. `report.py` adds which storages they are on.
        self.digest = hash((operand_digest, *map(digest.of_text, kwargs), *parts))
        self.made = [store for store in self.stores if store.last_writer == NO_JOB_YET]
        self.written = [*written, *self.made]

    @property
    def plain_bytes(self) -> int:
        return sum([span_of(tensor).nbytes for tensor in self.plain]) if self.plain else 0

    def copy_operands(self) -> None:
        """Copy the plain operands, since the script may change them before the job runs."""
        self.args, self.kwargs = replace(Tensor, snapshot, self.args, self.kwargs)
        self.plain = []

    def history(self) -> int:
        """Hash the job with its operands' past writes, so that a difference reaches its outputs."""
        return hash((self.digest, *[store.digest.value for store in self.stores]))

    def _capture(self, values: Any, places: dict[int, Place], parts: list[int]) -> list[Any]:
        captured = []
        for value in values:
            if isinstance(value, Placed):
                store, window = value._store, value._window
                self.stores.append(store)
                parts.append(window.key)
                if (value := places.get(key := id(value))) is None:
                    value = places[key] = Place(store, window)
            elif isinstance(value, Tensor):
                self.plain.append(value)
                parts.append(0)
            elif type(value) is list:
                value = self._capture(value, places, parts)
                parts.append(len(value))
            else:
                parts.append(digest.of_argument(value))
            captured.append(value)
        return captured
