"""Giving a tensor another storage: `.data = x`, and making a plain tensor sharded.

An assignment changes shards, so it may have to wait in the queue as a job, until a round of
messages shows that all ranks have made it. See [Note: acting alone] in `comm/rounds.py`.
"""

import threading

import torch
from torch import Tensor
from torch.nn import Parameter

from shardtensor import internals, layout
from shardtensor.comm import callsite
from shardtensor.comm.sharding import Sharding
from shardtensor.comm.verdicts import Stance
from shardtensor.deferred.writes import View
from shardtensor.errors import UnsupportedError
from shardtensor.internals import Args
from shardtensor.layout import Window
from shardtensor.tensor import (
    building,
    digest,
    engine,
    former_alias,
    gradients,
    private,
    refusals,
    scope,
    transfer,
)
from shardtensor.tensor.base import Place, Sharded, bind, rebind, sharded, sharded_class, unbind
from shardtensor.tensor.fallback import read_values
from shardtensor.tensor.jobs import Job
from shardtensor.tensor.queue import empty_job, queue_for
from shardtensor.tensor.stand_in import StandIn
from shardtensor.tensor.storage import Role, Storage

_keep_alive = threading.local()
_ASSIGN = "`.data =`"
_FREE_AT_ONCE_BYTES = 32 << 10


def cut(
    source: Tensor,
    sharding: Sharding,
    device: torch.device,
    identity: int,
    *,
    share: bool = False,
    pack: bool = False,
) -> Sharded:
    """Shard a tensor that every rank has in full, by taking this rank's part. Nothing is sent.

    `source` is plain or `Storage.is_unplaced`. With `share`, a part that is all of `source` uses
    its memory, even under `init(lazy=True)`. Gaps between the elements stay unless `pack` is given,
    since the strides decide which loop a kernel runs and how it draws random values.
    """
    with internals.outside_user_modes():
        if isinstance(source, Sharded) and (
            source._store.is_materialized or (sharding.queue and not sharding.queue.is_together())
        ):
            source = read_values(source, "sharding")
        view = Window.of(source)
        pack = pack or (isinstance(source, Sharded) and source._store.role is Role.UNREAD)
        window = layout.compact(view, view.dtype) if pack else layout.at_start(view)
        store = Storage.for_window(window, sharding, device, identity)
        store.lazy = building.now.is_lazy
        # If elements repeat, as after `expand`, write each memory location only once.
        once = window if window.nested else layout.cover(window, window.dtype)
        values = source if window.nested else source.as_strided(once.shape, once.stride)
        if isinstance(values, Sharded):
            origin, view = values._store, values._window
            is_all = view.covers(origin.numel, origin.dtype) and origin.device == store.device
            store.restart(
                hash((origin.digest.value, view.key)), origin.contents if is_all else None
            )
            if not is_all:
                store.copy_in(once, View(origin.contents, view), can_wait=True)
            store.limit_logged_sources()
        else:
            _fill(store, values, once, share)
        former_alias.note_cut(store, source)
        return sharded(store, window)


def _fill(store: Storage, values: Tensor, window: Window, share: bool) -> None:
    if (queue := queue_for(store)) is None:
        return store.fill_from(values, window, share=share)

    def on_shards(args: Args, *_: object) -> None:
        store.fill_from(args[1], window, share=share)

    def on_whole(flat: Tensor, values: Tensor) -> None:
        layout.view_in(window, flat.zero_()).copy_(values)

    # Run the job now, since the caller goes on to watch for writes to either tensor.
    job = Job(_ASSIGN, (Place.of_all(store), values.detach()), {}, (), on_shards, on_whole)
    queue.add(job, at_once=True)


def set_data(target: Sharded, source: Tensor) -> None:
    """Implement `target.data = source`."""
    if isinstance(source, StandIn):
        source = source.shards()
    if scope.is_idle():
        if not isinstance(source, Sharded):
            refusals.refuse_zero_buckets()
        before = target._store.device, target._store.dtype
        assign_data(target, source)
        if before != (target._store.device, target._store.dtype) and _is_trained(target):
            _free_the_old_shard(target._store)
    else:
        engine.current.assign(target, source)


def _is_trained(tensor: Sharded) -> bool:
    return tensor._is_param or tensor._store.role is Role.GRADIENT


def _free_the_old_shard(store: Storage) -> None:
    """Run the queued move or cast now, so that memory is freed before the next forward."""
    if (queue := queue_for(store)) is not None and store.sharding.shards > 1:
        queue.settle_all(Stance.NEEDS_QUEUE)
        # The old shard is freed only once a further round shows that all ranks have dropped it.
        # Force one for a large tensor. A small one can wait for the next tensor's round.
        if store.private is None and store.numel * store.dtype.itemsize >= _FREE_AT_ONCE_BYTES:
            queue.add(empty_job(store), at_once=True)


def assign_data(target: Sharded, source: Tensor, *, watches: bool = True) -> None:
    """Assign `target.data = source` without telling the training engine.

    With `watches`, later writes to either tensor are watched for: see [Note: former aliases].
    """
    old = target._store
    with internals.without_torch_functions():
        if source.layout != torch.strided or source.is_meta:
            raise RuntimeError(
                "Attempted to set `.data` to a tensor of an incompatible tensor type."
            )
        if target.requires_grad and not (source.is_floating_point() or source.is_complex()):
            raise RuntimeError(
                "A tensor that requires gradients must be floating point or complex."
            )
        if isinstance(source, Sharded) and source._store is old:
            rebind(target, old, source._window)
        elif old.whole is not None:
            _assign_while_gathered(target, source)
        elif isinstance(source, Sharded) and (old.is_unplaced or not source._store.is_unplaced):
            _replace_storage(target, source)
        else:
            identity = hash((old.digest.identity, digest.of_name("assigned")))
            part = cut(source, old.sharding.sharded, source.device, identity, share=True)
            _replace_storage(target, part)
            if watches:
                former_alias.watch(part._store, source)


def _replace_storage(target: Sharded, source: Sharded) -> None:
    old, store, window = target._store, source._store, target._window
    rebind(target, store, source._window)
    store.is_under_ddp |= old.is_under_ddp
    takes_over = store.role is not Role.PARAMETER
    is_trained = target._is_param or old.role is Role.GRADIENT
    if is_trained and (queue := queue_for(old)) is not None and queue is store.queue:
        job = _assignment(target, Place(old, window), takes_over)
        queue.add(job, releases=(old.stop - old.start) * old.dtype.itemsize)
    elif target._replaced is not None:
        target._replaced = None
    if takes_over:
        store.role = Role.GRADIENT if old.role is Role.GRADIENT else store.role
        store.label, store.membership = old.label, old.membership
        store.digest.twin = old.digest.twin
        store.digest.lineage = old.digest.lineage
    if target._is_param:
        take_ownership(target)


def _assignment(target: Sharded, old: Place, takes_over: bool) -> Job:
    """Return a job that records whether all ranks assigned to `target.data`, or only some."""
    store, last_write = target._store, private.describe_write(_ASSIGN, callsite.user_position())

    new = store, target._window

    def on_all_ranks(*_: object) -> None:
        if takes_over:  # a queued deep copy may have set `twin` only just now
            store.digest.twin = old._store.digest.twin
        if target._replaced is not None:
            target._replaced = None

    def alone(*_: object) -> None:
        replaced = target._replaced or private.Replaced(old._store, old._window)
        replaced.last_write = last_write
        target._replaced = None if (replaced.store, replaced.window) == new else replaced

    return Job(_ASSIGN, (old, target), {}, (), on_all_ranks, alone)


def _assign_while_gathered(target: Sharded, source: Tensor) -> None:
    """Inside `gathered()` a rank may act alone, so copy the values and leave the storage."""
    store = target._store
    if (source.shape, source.dtype) != (target.shape, target.dtype):
        raise UnsupportedError(
            f"Inside gathered(), {store.name} cannot take another shape or dtype. Assign it on "
            "every rank, outside the block."
        )
    values = read_values(source, "assigning .data") if isinstance(source, Sharded) else source
    with torch.no_grad():
        layout.view_in(target._window, store.resident).copy_(values)
    store.digest.count_write()
    if not isinstance(source, Sharded) or source._store.is_unplaced:
        former_alias.watch(store, source, has_same_values=False)


def take_ownership(parameter: Sharded) -> None:
    """Shard a new parameter's storage by rows, unless it already belongs to a parameter."""
    store, window = parameter._store, parameter._window
    if store.role is Role.PARAMETER or store.is_unplaced:
        return
    if store.whole is None and window.covers(store.numel, store.dtype):
        sharding = store.sharding if window.has_rows else store.sharding.replicated
        transfer.redistribute(
            store, sharding, layout.row_cuts(window, sharding.shards), "Parameter"
        )
    store.role = Role.PARAMETER


def turn_sharded(tensor: Tensor, store: Storage, window: Window) -> Tensor:
    """Make `tensor` sharded in place, so all references follow. Return the former tensor."""
    with internals.outside_user_modes():
        former = sharded(store, window)
        former.requires_grad = tensor.requires_grad
        cls = type(former) if type(tensor) in (Tensor, Parameter) else sharded_class(type(tensor))
        is_parameter, gradient = isinstance(tensor, Parameter), tensor.grad
        with internals.keeping_hooks(tensor):
            try:
                internals.swap_implementations(tensor, former)
            except RuntimeError as error:
                raise UnsupportedError(
                    f"{store.name} cannot be sharded while a profiler or autocast holds on to it. "
                    "Shard it before its first use in that block, or after the block."
                ) from error
            unbind(former)
            tensor.__class__, former.__class__ = cls, Tensor
            vars(tensor).update(vars(former), _is_param=is_parameter)
            vars(former).clear()
            assert isinstance(tensor, Sharded)
            bind(tensor, store, window)
            if store.family is None:
                engine.current.watch(tensor)
        if (
            gradient is not None
            and gradient.shape == tensor.shape
            and gradient.dtype == tensor.dtype
        ):
            former.grad = None
            tensor.grad = _carry_over(gradient, store, window)
        if is_parameter and not store.is_unplaced:
            store.role = Role.PARAMETER
    return former


def _carry_over(gradient: Tensor, store: Storage, window: Window) -> Tensor:
    """Shard a plain gradient in place. It stays plain if another tensor uses its memory."""
    if type(gradient) is not Tensor or gradient.layout is not torch.strided:
        return gradients.allocate(store, window).copy_(gradient.to_dense())
    if internals.references_in_torch(gradient) or internals.tensors_on_memory_of(gradient) > 1:
        return gradient
    part = gradients.allocate(store, window).copy_(gradient.detach())
    turn_sharded(gradient.detach_(), part._store, part._window)  # type: ignore[attr-defined]
    return gradient


def _share_with_plain(target: Tensor, source: Tensor) -> None:
    """Make `plain` sharded before `plain.data = sharded`, which would leave it no memory."""
    if not isinstance(source, Sharded) or isinstance(target, Sharded):
        return
    with internals.without_torch_functions():
        if target.is_meta or target.layout != torch.strided:
            return
        if not target.is_leaf or not internals.is_plain(target):
            raise UnsupportedError(
                f"{source._store.name} is sharded, and can be the `.data` of a plain leaf tensor "
                "only. Assign `.full_tensor()` instead."
            )
        if target.requires_grad and not (source.is_floating_point() or source.is_complex()):
            raise RuntimeError(
                "A tensor that requires gradients must be floating point or complex."
            )
    # Torch goes on to use the former `TensorImpl` through a raw pointer, so keep it alive.
    _keep_alive.former = turn_sharded(target, source._store, source._window)


_registration = internals.before_data_is_set(_share_with_plain)
