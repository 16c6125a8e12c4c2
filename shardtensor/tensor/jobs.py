"""An operator that makes or writes shards, kept until it is known whether all ranks have it.

See [Note: acting alone]. A job runs late but once, and owns all that it reads.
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
from shardtensor.tensor.storage import UNBORN, Storage
from shardtensor.tensor.streams import Queued

# Is given the arguments, with a `Place` for each sharded tensor, and a digest of them.
OnShards = Callable[[Args, Kwargs, int], object]
# Is given the arguments as whole, plain tensors.
OnWholes = Callable[..., Any]


class Job:
    serial = 0
    # Whether it is known to run alone.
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
        known_as: int | None = None,
        may_wait: bool = True,
    ) -> None:
        """`on_wholes` is by default `op`. What it returns goes to `results`, which are new.

        A job that is `known_as` a digest is not compared by the values of its plain operands.
        Nor is one by its numbers on a device, unless it `may_wait` for that.
        """
        self.may_wait = may_wait
        self.op, self.on_shards, self.on_wholes = op, on_shards, on_wholes or op
        self.position, self.settings = callsite.user_position(4), Settings.now()
        # The storages of the arguments and then of the results, and the plain tensors among those.
        self.stores: list[Storage] = []
        self.plain: list[Tensor] = []
        parts: list[int] = [digest.of_name(op)]
        places: dict[int, Place] = {}
        self.args = tuple(self._capture(args, places, parts))
        self.kwargs = dict(zip(kwargs, self._capture(kwargs.values(), places, parts), strict=True))
        self.results = self._capture(results, places, parts) if results else ()
        if known_as is None:
            compared = (t for t in self.plain if may_wait or not is_device_number(t))
            known_as = hash(tuple(hash((digest.of_argument(t), t.shape)) for t in compared))
        # All that the ranks compare, apart from which storages these are.
        self.digest = hash((known_as, *map(digest.of_text, kwargs), *parts))
        self.made = [store for store in self.stores if store.awaited == UNBORN]
        self.written = [*written, *self.made]

    @property
    def plain_bytes(self) -> int:
        return sum([span_of(tensor).nbytes for tensor in self.plain]) if self.plain else 0

    def copy_operands(self) -> None:
        """The script may change its plain tensors before this runs."""
        self.args, self.kwargs = replace(Tensor, snapshot, self.args, self.kwargs)
        self.plain = []

    def history(self) -> int:
        """For the digests of what it writes. Ranks that differ in an operand then do so there."""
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
