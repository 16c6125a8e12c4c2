"""Giving deferred storages their values, which is the long part of building or loading."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from shardtensor import rng
from shardtensor.progress import progress
from shardtensor.tensor import building
from shardtensor.tensor.storage import Storage

_TITLE = "Filling this rank's shards"


@contextlib.contextmanager
def counting_early_fills() -> Iterator[None]:
    """An initialiser that reads, as `trunc_normal_` does, fills its weight while it is built."""
    with contextlib.ExitStack() as stack:
        bar = functools.cache(lambda: stack.enter_context(progress(_TITLE)))
        with building.entered(on_fill=lambda nbytes: bar()(nbytes)):
            yield


def fill(stores: Sequence[Storage]) -> None:
    sizes = [(store.stop - store.start) * store.dtype.itemsize for store in stores]
    with progress(_TITLE, sum(sizes)) as advance:
        for store, size in zip(stores, sizes, strict=True):
            with rng.keeping_whole_draws() as used:
                store.materialize()
            _for_the_next = used  # which may be cut from the same draw
            advance(size)
