"""Making the ranks draw from one random stream."""

import contextlib
import zlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm.agreement import agree
from shardtensor.comm.channel import Channel
from shardtensor.rng import default_generator
from shardtensor.storage import Storage


@contextlib.contextmanager
def shared_stream(
    store: Storage, explicit: torch.Generator | None
) -> Iterator[tuple[torch.Generator, int]]:
    """Yield the generator for a draw on `store`, in the first rank's state, and a digest of that.

    A rank whose generator was in another state gets that back afterwards.
    """
    generator = explicit or default_generator(store.device)
    sharding = store.sharding
    in_step = explicit is None and Storage.building_on.issuperset(sharding.ranks)
    if in_step or store.whole is not None or sharding.index is None or len(sharding.ranks) == 1:
        yield generator, digest_of_state(generator.get_state())
        return
    with following(
        sharding.channel(), sharding.first_rank, [generator], "draw values for", [store]
    ):
        yield generator, digest_of_state(generator.get_state())


@contextlib.contextmanager
def following(
    channel: Channel,
    leader: int,
    generators: Sequence[torch.Generator],
    action: str,
    subjects: Sequence[Storage] = (),
) -> Iterator[None]:
    """`follow` for a while: a generator that had another state gets that back at the end."""
    displaced = follow(channel, leader, generators, action, subjects)
    try:
        yield
    finally:
        for generator, state in displaced:
            generator.set_state(state)


def follow(
    channel: Channel,
    leader: int,
    generators: Sequence[torch.Generator],
    action: str,
    subjects: Sequence[Storage] = (),
) -> list[tuple[torch.Generator, Tensor]]:
    """Give `generators` the states they have on rank `leader`. Returns those that were others."""
    own = [generator.get_state() for generator in generators]
    digests = agree(channel, action, subjects, list(map(digest_of_state, own)), written=())
    first = channel.ranks.index(leader)
    displaced = []
    if any(theirs != digests[first] for theirs in digests):
        offer = [state.numpy() for state in own] if channel.index == first else None
        states = channel.exchange(offer, lambda: action)[first]
        for i, generator in enumerate(generators):
            if digests[channel.index][i] != digests[first][i]:
                displaced.append((generator, own[i]))
                generator.set_state(torch.from_numpy(states[i]))
    return displaced


def generators_for(device: torch.device) -> list[torch.Generator]:
    """The default generators that building a model on `device` may draw from."""
    return [default_generator(d) for d in dict.fromkeys([torch.device("cpu"), device])]


def digest_of_state(state: Tensor) -> int:
    with internals.without_torch_functions():
        return zlib.crc32(state.numpy().data)
