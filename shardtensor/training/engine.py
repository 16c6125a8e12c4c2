"""Implements `tensor.engine.Engine`: operations on a sharded tensor while a model computes.

Such a tensor is unwrapped, or is used outside its unit: the group that `wrap()` gathers it with.
"""

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm import recording
from shardtensor.construct import optimizer_state
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import private, remote, scope
from shardtensor.tensor.assign import assign_data
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.engine import Function
from shardtensor.tensor.operands import replace, tensors_in
from shardtensor.tensor.storage import Role, Storage
from shardtensor.training import copies, membership, rounding, watched
from shardtensor.training.autograd import gradients, link, no_sync
from shardtensor.training.autograd.backward import Backward
from shardtensor.training.autograd.leaf import Leaf
from shardtensor.training.autograd.saved import Saving
from shardtensor.training.call import Call, CallPhase, recover
from shardtensor.training.copies import WholeCopy
from shardtensor.training.schedule import generation


class Engine:
    differentiate = staticmethod(link.differentiate)
    follow = staticmethod(optimizer_state.follow)
    generating = staticmethod(generation.generating)

    def watch(self, tensor: Sharded) -> None:
        gradients.watch(tensor)
        # Forward may freeze or unfreeze a weight through another reference, such as an optimizer's.
        if (unit := membership.unit_of(tensor._store)) is not None:
            unit.follow_requires_grad(tensor)

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        recording.refuse("A sharded model", may_trace=lambda: _are_constants(args, kwargs))
        with Call.running() as call:
            assert call.forward is not None
            return self._call_on_copies(call.forward, func, args, kwargs)

    def gather(self, store: Storage, op: object) -> Tensor:
        with Call.running() as call:
            assert call.forward is not None
            call.forward.make_room([store])
            return call.forward.copy_of(store, op, meets_activations=False).whole

    def write(self, targets: list[Sharded], run: Function, args: Args, kwargs: Kwargs) -> object:
        recover()
        held = [(t._store, unit) for t in targets if (unit := membership.unit_of(t._store))]
        for store, _ in held:
            if membership.is_rounded(store):
                rounding.settle_before_write(store)
        for target in targets if internals.in_backward() else ():
            Backward.outermost().versions.setdefault(target._store, target._store.digest.version)
        for store, _ in held:
            store.run_pending_work()
        result = run(args, kwargs)
        for store, unit in held:
            unit.follow(store, lambda new: copies.gather_whole(new, "a write in forward"))
        return result

    def assign(self, target: Sharded, source: Tensor) -> None:
        shards = None if isinstance(source, Sharded) else copies.shards_of(source)
        values = rounding.exact_values(source) if shards is None else shards
        values = rounding.as_stored(values, target._store)
        self.write([target], lambda *_: assign_data(target, values), (), {})

    def link(self, tensor: Sharded, values: Tensor) -> Tensor:
        if tensor.requires_grad and torch.is_grad_enabled():
            link.link([values], [tensor])
        if isinstance(base := internals.base_of(tensor), Sharded) and base.is_leaf:
            no_sync.note_forward([Leaf.of(base)])
        return values

    def is_cast(self, tensor: Sharded) -> bool:
        store = tensor._store
        return (membership.cast_dtype(store) or membership.offload_device(store)) is not None

    def _call_on_copies(
        self, phase: CallPhase, func: Function, args: Args, kwargs: Kwargs
    ) -> object:
        name, given = f"torch.{func.__name__}", (args, kwargs)
        args, kwargs, dtype = rounding.apply_policy(args, kwargs)
        tensors, is_in_model = tensors_in(args, kwargs), scope.is_computing()
        plain_devices = {t.device for t in tensors if not isinstance(t, Sharded)}
        used: dict[Storage, WholeCopy] = {}
        plain: dict[int, Tensor] = {}
        casts: list[tuple[Tensor, Tensor, Storage]] = []

        def whole(tensor: Sharded) -> Tensor:
            if tensor._store.role is Role.PARAMETER and tensor.requires_grad:
                _require_same(tensor)
            if (store := tensor._store) not in used:
                used[store] = phase.copy_of(store, name, meets_activations=bool(plain_devices))
                used[store].untrack()
            if id(tensor) not in plain:
                with internals.outside_user_modes():
                    values = internals.get_plain_data(used[store].view(tensor._window))
                    used[store].track(values, tensor)
                plain[id(tensor)] = self.link(tensor, values)
                is_cast, device = (
                    dtype and membership.cast_dtype(store),
                    membership.offload_device(store),
                )
                device = device if is_in_model or device in plain_devices else None
                if is_cast or device:
                    cast = values.to(device or values.device, dtype if is_cast else values.dtype)
                    plain[id(tensor)] = cast
                    casts.append((values, cast, store))
            return plain[id(tensor)]

        phase.make_room({t._store for t in tensors if isinstance(t, Sharded)})
        with internals.outside_transforms():
            args, kwargs = replace(Sharded, whole, args, kwargs)
        # During recomputation, a wrapped weight's own unit may be unsharded too.
        holders = [copy.holder for store, copy in used.items() if not membership.unit_of(store)]
        saving = Saving(phase.call, holders)
        saving.begin()
        try:
            for values, cast, _ in casts:
                saving.note_cast(values, cast)
            result = saving.run(func, args, kwargs)
        finally:
            saving.end()
        with internals.outside_user_modes():
            # `embedding(max_norm=...)`, for one, writes to its weight.
            for values, cast, store in casts:
                if internals.write_count(cast) and membership.rounds(cast.dtype, store):
                    copies.refuse_rounded_write(store, cast.dtype)
                elif internals.write_count(cast):
                    values.copy_(cast)
            for copy in used.values():
                copy.write_back_changes(name)
        if any(membership.is_rounded(store) for _, _, store in casts):
            watched.follow_results(result, func, *given)
        return result


def _require_same(weight: Sharded) -> None:
    """Raise if a trained weight differs by rank. See [Note: acting alone] in `comm/rounds.py`."""
    store = weight._store
    is_suspect = store.last_use or store.private is not None or weight._replaced is not None
    if is_suspect and torch.is_grad_enabled() and not remote.is_read():
        store.settle(to_write=True)
        # A weight that only this rank has cannot be compared.
        if store.number is not None or weight._replaced is not None:
            private.require_same([weight])


def _are_constants(args: Args, kwargs: Kwargs) -> bool:
    """Whether the weights of a call are frozen, and inside `gathered()`."""
    weights = (t for t in tensors_in(args, kwargs) if isinstance(t, Sharded))
    return all(t._store.whole is not None and not t.requires_grad for t in weights)
