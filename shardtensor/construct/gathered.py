"""`gathered()` and `full_state_dict()`: whole parameters, on request."""

import contextlib
import functools
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardtensor import internals, layout
from shardtensor.comm import leaving, trace, world
from shardtensor.comm.agreement import DIVERGENCE_REMEDY, agree, by_rank
from shardtensor.comm.sections import Section
from shardtensor.construct.arguments import require_module
from shardtensor.construct.host_copies import on_one_rank, whole_copy
from shardtensor.errors import (
    DivergenceError,
    MismatchError,
    ShardError,
    UsageError,
)
from shardtensor.tensor import building, digest, private, transfer
from shardtensor.tensor.base import sharded_of
from shardtensor.tensor.rng_sync import follow, generators_for
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.tensor.storage import Storage

# For each storage, the `modifier_rank` of the innermost `gathered()` block that has it.
_modifiers: "weakref.WeakKeyDictionary[Storage, int | None]" = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def gathered(
    params: nn.Module | Tensor | Iterable[Tensor | None] | None,
    modifier_rank: int | None = None,
    *,
    enabled: bool = True,
    only_rank: int | None = None,
) -> Iterator[None]:
    """Make parameters whole on every rank, so that one rank can read or write them alone.

    All ranks must enter and leave the block. Writes inside it persist. With `modifier_rank`, a
    global rank, every rank ends up with that rank's values. Without it, all ranks must make the
    same writes, or else leaving the block undoes them and raises `DivergenceError`. Plain tensors
    and None are ignored.

    With `only_rank`, a module holds plain copies in host memory on that rank, as another library's
    save function needs, and stays sharded on the others. The copies are read-only.
    """
    _check_rank(only_rank, "only_rank")
    if only_rank is not None and modifier_rank is not None:
        raise UsageError(
            "gathered() takes modifier_rank, to write, or only_rank, to read; not both."
        )
    with contextlib.ExitStack() as stack:
        if enabled and only_rank is not None:
            stack.enter_context(on_one_rank(params, only_rank))
        elif enabled:
            for stores in _storages(params, modifier_rank):
                stack.enter_context(_whole(stores, modifier_rank))
        yield


def full_state_dict(module: nn.Module, *, rank: int | None = None) -> dict[str, Any]:
    """A copy of the state dict with plain, whole tensors, in which tied weights stay tied.

    All ranks call this. With `rank`, only that rank receives the tensors; the others get `{}`.
    """
    require_module(module, "full_state_dict")
    _check_rank(rank, "rank")
    state = module.state_dict()
    is_wanted = rank in (None, world.rank())
    copies: dict[Any, Any] = {}
    result: Any = OrderedDict()
    for key, value in state.items():
        if isinstance(value, ShardedTensor):
            store = value._store
            if store not in copies:
                copies[store] = whole_copy(store, "full_state_dict()", rank)
            if is_wanted:
                result[key] = layout.view_in(value._window, copies[store])
        elif is_wanted and type(value) is Tensor and value.layout == torch.strided:
            tie = value.untyped_storage(), layout.Window.of(value)
            result[key] = copies[tie] = copies[tie] if tie in copies else value.clone()
        elif is_wanted:
            result[key] = value
    if is_wanted and hasattr(state, "_metadata"):
        result._metadata = state._metadata
    return result


def _check_rank(rank: int | None, argument: str) -> None:
    size = world.size()
    if rank is not None and (type(rank) is not int or not 0 <= rank < size):
        raise UsageError(f"{argument} is {rank!r}. Use None or a global rank from 0 to {size - 1}.")


def _storages(params: Any, modifier_rank: int | None) -> list[list[Storage]]:
    """The storages to gather, or whose modifier changes in a nested block, grouped by sharding."""
    _check_rank(modifier_rank, "modifier_rank")
    groups: dict[int, dict[Storage, None]] = defaultdict(dict)
    for tensor in _tensors(params):
        store = tensor._store
        sharding = store.sharding
        if modifier_rank is not None and modifier_rank not in sharding.ranks:
            raise UsageError(
                f"modifier_rank is {modifier_rank}, but {store.name} lives on "
                f"{world.describe(sharding.ranks)}. Choose one of those."
            )
        is_covered = store.whole is not None and modifier_rank in (None, _modifiers.get(store))
        if sharding.index is not None and len(sharding.ranks) > 1 and not is_covered:
            groups[sharding.key][store] = None
    return [list(stores) for stores in groups.values()]


def _tensors(params: Any) -> Iterator[ShardedTensor]:
    if isinstance(params, ShardedTensor):
        yield params
    elif isinstance(params, nn.Module):
        yield from _tensors([*map(sharded_of, params.parameters()), *params.buffers()])
    elif isinstance(params, Iterable) and not isinstance(params, Tensor | str):
        for entry in params:
            yield from _tensors(entry)
    elif params is not None and not isinstance(params, Tensor):
        raise UsageError(
            f"gathered() takes a module, a parameter or an iterable of them, and got {params!r}."
        )


@contextlib.contextmanager
def _whole(stores: list[Storage], modifier_rank: int | None) -> Iterator[None]:
    channel = stores[0].sharding.channel()
    new = [store for store in stores if store.whole is None]
    for store in new:
        store.settle(to_write=True)
        store.materialize()
    # Check that the ranks have made the same writes. A difference that has already been reported is
    # let through if there is a `modifier_rank`, since that is how users repair it.
    checked = [s for s in new if modifier_rank is None or not s.digest.is_reported]
    action = "enter gathered() with"
    # A tensor that a rank has changed alone enters the block with that rank's values. They are
    # compared when the block ends.
    modifiers = agree(
        channel, action, stores, modifier_rank, written=checked, can_wait=True, differences=list
    )
    if not modifiers.is_unanimous:
        sides = by_rank(channel, modifiers, "modifier_rank={}".format)
        raise MismatchError(
            f"The ranks entered gathered() differently.\n{sides}\nPass the same one."
        )
    for store in new:
        if store.sharding.shards > 1:
            trace.record("gather", "gathered()", store.name, store.numel * store.dtype.itemsize)
    wholes = [transfer.start_gather(store)() for store in new]
    outer_modifiers = {store: _modifiers.get(store) for store in stores}
    old_states = {store: store.digest.value for store in new}
    for store, whole in zip(new, wholes, strict=True):
        store.set_whole(whole if store.private is None else store.private.values.clone())
    _modifiers.update(dict.fromkeys(stores, modifier_rank))

    def leave(can_communicate: bool) -> None:
        checksums = {}
        with Section():
            try:
                if can_communicate:
                    checksums = dict(zip(stores, _reconcile(stores, modifier_rank), strict=True))
            finally:
                _modifiers.update(outer_modifiers)
                for store, old_state in old_states.items():
                    part = store.local
                    store.set_whole(None)
                    if checksums:
                        with internals.outside_user_modes():
                            private.share(store, checksums[store], part)
                    else:
                        store.restart(old_state)

    try:
        yield
    except BaseException as error:
        # Do not hide the body's error behind one from leaving the block.
        with contextlib.suppress(ShardError), leaving.carrying_an_error():
            leave(can_communicate=isinstance(error, Exception))
        raise
    leave(can_communicate=True)


def _reconcile(stores: list[Storage], modifier_rank: int | None) -> list[int]:
    """Make the whole copies equal on all ranks, or raise. Returns their checksums."""
    sharding = stores[0].sharding
    channel = sharding.channel()
    with internals.outside_user_modes():
        own = [digest.of_values(store.resident) for store in stores]
    checksums = agree(channel, "leave gathered() with", stores, tuple(own), written=())
    for at, store in enumerate(stores):
        if len({seen[at] for seen in checksums}) == 1:
            continue
        if modifier_rank is None:
            sides = by_rank(channel, checksums, functools.partial(_show_checksum, at))
            raise DivergenceError(
                f"Inside gathered(), the ranks wrote different things to {store.describe()}, "
                f"so all writes of the block were undone.\n{sides}\n{DIVERGENCE_REMEDY}"
            )
        trace.record("scatter", "gathered()", store.name, store.resident.nbytes)
        transfer.broadcast(channel, modifier_rank, store.resident, store.name)
    if modifier_rank is not None and building.now.ranks:
        # Inside `init()`, the modifier may have drawn random numbers alone. The rest of the model
        # is drawn by all ranks, so they take over its generators' state.
        follow(channel, modifier_rank, generators_for(stores[0].device), "leave gathered()")
    return checksums[0 if modifier_rank is None else channel.ranks.index(modifier_rank)]


def _show_checksum(at: int, checksums: tuple[int, ...]) -> str:
    return f"checksum {checksums[at] & 0xFFFFFFFF:08x}"
