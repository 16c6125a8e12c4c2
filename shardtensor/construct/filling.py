"""Allocating and filling lazy storages, which is the slow part of building or loading."""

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
    """Show progress for weights that are filled during the build, as `trunc_normal_` forces."""
    with contextlib.ExitStack() as stack:
        bar = functools.cache(lambda: stack.enter_context(progress(_TITLE)))
        with building.entered(on_fill=lambda nbytes: bar()(nbytes)):
            yield


def fill(stores: Sequence[Storage]) -> None:
    sizes = [(store.stop - store.start) * store.dtype.itemsize for store in stores]
    with progress(_TITLE, sum(sizes)) as advance:
        for store, size in zip(stores, sizes, strict=True):
            with rng.caching_whole_draws() as used:
                store.materialize()
            # Hold on to the draws, since the next storage may be a slice of one.
            _for_the_next = used
            advance(size)
