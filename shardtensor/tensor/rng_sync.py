"""Making the ranks draw from one random stream."""

import contextlib
import platform
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm import tree, world
from shardtensor.comm.agreement import agree, by_rank
from shardtensor.comm.channel import Channel
from shardtensor.comm.sharding import Sharding
from shardtensor.comm.tree import Tally
from shardtensor.errors import MismatchError
from shardtensor.rng import Draw, default_generator
from shardtensor.rng.follower import Follower
from shardtensor.tensor import building
from shardtensor.tensor.storage import Storage

Displaced = list[tuple[torch.Generator, Tensor]]

_CPU_REMEDY = (
    'Set ATEN_CPU_CAPABILITY to one that all of them have, such as "avx2", or build on the '
    "accelerators, with init(device=...)."
)
_DEVICE_REMEDY = "Use devices of one model, or draw on the CPU and then move the model."


class SharedStreams(contextlib.AbstractContextManager[Any]):
    """Gives generators the states that they have on a mesh's first rank, until the block ends.

    A generator that had another state then gets that back, advanced by what has been drawn.
    """

    def __init__(self, sharding: Sharding) -> None:
        self.sharding = sharding
        self.generators: list[torch.Generator] = []
        self._followers: list[Follower] = []
        # For each type of device: the `kernels_of` that each rank reported.
        self._kernels: dict[str, Tally[str]] = {}

    def include(
        self, generators: Sequence[torch.Generator], action: str, subjects: Sequence[Storage] = ()
    ) -> None:
        sharding = self.sharding
        new = [g for g in generators if not any(g is known for known in self.generators)]
        self.generators += new
        if new and sharding.index is not None:
            displaced, kernels = follow(
                sharding.channel(), sharding.first_rank, new, action, subjects
            )
            self._kernels |= kernels
            self._followers += [Follower(*pair) for pair in displaced]

    def jump_over(self, generator: torch.Generator, draw: Draw) -> None:
        generator.set_state(draw.end_state())
        for follower in self._followers:
            if follower.generator is generator:
                follower.note(draw)

    def require_same_kernels(self, store: Storage) -> None:
        kind = store.device.type
        if (kernels := self._kernels.get(kind)) is not None and not kernels.is_unanimous:
            raise MismatchError(
                f"The ranks cannot compute {store.name} with the bits of one process: their "
                f"{kind} kernels draw different values from one seed.\n"
                f"{by_rank(self.sharding.channel(), kernels)}\n"
                f"{_CPU_REMEDY if kind == 'cpu' else _DEVICE_REMEDY}"
            )

    def __exit__(self, *_: object) -> None:
        with internals.outside_user_modes():
            for follower in self._followers:
                follower.give_back()


def use_device(device: torch.device) -> None:
    """Inside `init()`, give a device's generator the first rank's state before its first draw."""
    if building.now.streams and device.type != "meta":
        building.now.streams.include(
            [default_generator(device)], f"draw on {device.type} in init()"
        )


@contextlib.contextmanager
def shared_stream(
    store: Storage, explicit: torch.Generator | None
) -> Iterator[tuple[torch.Generator, int, SharedStreams]]:
    """Yield the generator for a draw into `store`, a hash of its state, and its `SharedStreams`.

    The generator has the first rank's state. But under our DDP class each rank draws from its own
    state, as it does under torch's.
    """
    generator, sharding, kernels = explicit or default_generator(store.device), store.sharding, 0
    with SharedStreams(sharding) as streams:
        if (
            explicit is None
            and building.now.ranks
            and world.includes(building.now.ranks, sharding.ranks)
        ):
            use_device(store.device)
            streams = building.now.streams
        elif store.is_under_ddp and not building.now.ranks:
            kernels = tree.checksum(kernels_of(store.device))
        elif store.whole is None and len(sharding.ranks) > 1:
            streams.include([generator], "draw values for", [store])
        streams.require_same_kernels(store)
        yield generator, digest_of_state(generator.get_state()) ^ kernels, streams


def follow(
    channel: Channel,
    leader: int,
    generators: Sequence[torch.Generator],
    action: str,
    subjects: Sequence[Storage] = (),
) -> tuple[Displaced, dict[str, Tally[str]]]:
    """Give `generators` the states they have on rank `leader`.

    Returns the generators that changed, with their former states, and each rank's `kernels_of` for
    each type of device.
    """

    def merge(low: Any, high: Any) -> Any:
        return low[0] if low[0] == high[0] else None, list(map(tree.merge_runs, low[1], high[1]))

    own = [generator.get_state() for generator in generators]
    message = (
        list(map(digest_of_state, own)),
        [channel.say(kernels_of(g.device)) for g in generators],
    )
    same, kernels = agree(channel, action, subjects, message, written=(), merge=merge)
    displaced = []
    if same is None:
        offer = [state.numpy() for state in own] if world.rank() == leader else None
        states = channel.combine(offer, tree.first_given, lambda: action) or ()
        for generator, before, state in zip(generators, own, states, strict=True):
            if before.numpy().tobytes() != state.tobytes():
                displaced.append((generator, before))
                generator.set_state(torch.from_numpy(state))
    return displaced, {
        g.device.type: Tally(runs) for g, runs in zip(generators, kernels, strict=True)
    }


def kernels_of(device: torch.device) -> str:
    """Describe the hardware that draws depend on. A GPU's size decides where Philox values go."""
    if device.type == "cpu":
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    properties = getattr(torch.get_device_module(device), "get_device_properties", str)(device)
    sizes = ("multi_processor_count", "max_threads_per_multi_processor")
    return "{} multiprocessors of {} threads".format(*(getattr(properties, n, "?") for n in sizes))


def generators_for(device: torch.device) -> list[torch.Generator]:
    """The default generators that building a model on `device` may draw from."""
    return [default_generator(d) for d in dict.fromkeys([torch.device("cpu"), device])]


def digest_of_state(state: Tensor) -> int:
    with internals.without_torch_functions():
        return zlib.crc32(state.numpy().data)
