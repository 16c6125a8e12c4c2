"""What training does for a sharded tensor that a model computes with. See `tensor.engine`."""

import contextlib

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm import recording
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import private, remote, scope
from shardtensor.tensor.assign import give_values
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.engine import Function
from shardtensor.tensor.operands import replace, tensors_in
from shardtensor.tensor.storage import Role, Storage
from shardtensor.training import copies, rounding, watched
from shardtensor.training.autograd import gradients, link, no_sync
from shardtensor.training.autograd.backward import Backward
from shardtensor.training.autograd.saved import Saving
from shardtensor.training.call import Call, Visit, recover
from shardtensor.training.copies import WholeCopy
from shardtensor.training.schedule import generation
from shardtensor.training.schedule.order import Schedule


class Engine:
    differentiate = staticmethod(link.differentiate)

    def watch(self, tensor: Sharded) -> None:
        gradients.watch(tensor)
        # A forward may freeze or thaw a weight through an outside reference, as an optimizer's.
        if (copy := tensor._store.in_unit()) is not None and copy.unit.users:
            copy.unit.follow_requires_grad(tensor)

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        recording.refuse("A sharded model", may_trace=lambda: _are_constants(args, kwargs))
        with Call.running() as call:
            assert call.forward is not None
            return self._call_on_copies(call.forward, func, args, kwargs)

    def gather(self, store: Storage, op: object) -> Tensor:
        with Call.running() as call:
            assert call.forward is not None
            return call.forward.copy_of(store, op).whole

    def write(self, targets: list[Sharded], run: Function, args: Args, kwargs: Kwargs) -> object:
        recover()
        held = [(t._store, copy) for t in targets if (copy := t._store.in_unit()) is not None]
        for store, copy in held:
            if copy.is_rounded:
                rounding.settle_before_write(store)
        for target in targets if internals.in_backward() else ():
            Backward.outermost().versions.setdefault(target._store, target._store.digest.version)
        held = [(store, copy) for store, copy in held if copy.unit.users]
        for store, _ in held:
            store.catch_up()
        result = run(args, kwargs)
        for store, copy in held:
            copy.unit.follow(store, lambda new: copies.gather_whole(new, "a write in forward"))
        return result

    def assign(self, target: Sharded, source: Tensor) -> None:
        shards = None if isinstance(source, Sharded) else copies.shards_of(source)
        values = rounding.exact_values(source) if shards is None else shards
        if (copy := rounding.cast_copy_of(target)) and values.dtype is copy.dtype:
            values = values.to(target.dtype)  # forward's dtype is not meant for the shards
        if (copy := _offloaded_copy_of(target)) and values.device == copy.device:
            values = values.to(target.device)
        self.write([target], lambda *_: give_values(target, values), (), {})

    def link(self, tensor: Sharded, values: Tensor) -> Tensor:
        if tensor.requires_grad and torch.is_grad_enabled():
            link.link([values], [tensor])
        if (base := internals.base_of(tensor)).is_leaf:
            no_sync.note_forward([base])  # type: ignore[list-item]
        return values

    def generating(self, store: Storage) -> contextlib.AbstractContextManager[None]:
        return generation.generating(store, _serve_forward)

    def is_cast(self, tensor: Sharded) -> bool:
        return rounding.cast_copy_of(tensor) is not None or _offloaded_copy_of(tensor) is not None

    def _call_on_copies(self, visit: Visit, func: Function, args: Args, kwargs: Kwargs) -> object:
        name, given = f"torch.{func.__name__}", (args, kwargs)
        args, kwargs, dtype = rounding.apply_policy(args, kwargs)
        plain_devices = {t.device for t in tensors_in(args, kwargs) if not isinstance(t, Sharded)}
        is_in_model = scope.is_computing()
        used: dict[Storage, WholeCopy] = {}
        plain: dict[int, Tensor] = {}
        casts: list[tuple[Tensor, Tensor, WholeCopy]] = []

        def whole(tensor: Sharded) -> Tensor:
            if tensor._store.role is Role.PARAMETER and tensor.requires_grad:
                _require_same(tensor)
            if (store := tensor._store) not in used:
                used[store] = visit.copy_of(store, name)
                used[store].take_back()
            if id(tensor) not in plain:
                with internals.outside_user_modes():
                    values = internals.get_plain_data(used[store].lay(tensor._window))
                    used[store].give(values, tensor)
                plain[id(tensor)] = self.link(tensor, values)
                cast, moved = dtype and rounding.cast_copy_of(tensor), _offloaded_copy_of(tensor)
                moved = moved if moved and (is_in_model or moved.device in plain_devices) else None
                if like := cast or moved:
                    device = moved.device if moved else values.device
                    plain[id(tensor)] = values.to(device, dtype if cast else values.dtype)
                    casts.append((values, plain[id(tensor)], like))
            return plain[id(tensor)]

        with internals.outside_transforms():
            args, kwargs = replace(Sharded, whole, args, kwargs)
        # When a checkpoint computes again, a wrapped weight's own unit may be in use.
        saving = Saving(visit.call, [c.unit for store, c in used.items() if not store.in_unit()])
        saving.begin()
        try:
            for values, cast, _ in casts:
                saving.note_cast(values, cast)
            result = saving.run(func, args, kwargs)
        finally:
            saving.end()
        with internals.outside_user_modes():
            for values, cast, like in casts:  # as by `embedding(max_norm=...)`
                if internals.write_count(cast) and like.is_rounded:
                    like.refuse_write()
                elif internals.write_count(cast):
                    values.copy_(cast)
            for copy in used.values():
                copy.keep_writes(name)
        if any(like.is_rounded for _, _, like in casts):
            watched.follow_results(result, func, *given)
        return result


def _require_same(weight: Sharded) -> None:
    """A pass has compared its weights already. See [Note: acting alone]."""
    store = weight._store
    is_suspect = store.last_use or store.private is not None or weight._replaced is not None
    if is_suspect and torch.is_grad_enabled() and not remote.is_read():
        store.settle(to_write=True)
        if store.number is not None or weight._replaced is not None:  # or no other rank has it
            private.require_same([weight])


def _are_constants(args: Args, kwargs: Kwargs) -> bool:
    """Whether the weights of a call are frozen, and inside `gathered()`."""
    weights = (t for t in tensors_in(args, kwargs) if isinstance(t, Sharded))
    return all(t._store.whole is not None and not t.requires_grad for t in weights)


def _serve_forward(unit_key: int) -> None:
    from shardtensor.training import hooks  # `wrap()` has imported it

    hooks.serve_forward(Schedule.units[unit_key])


def _offloaded_copy_of(tensor: Sharded) -> WholeCopy | None:
    copy = tensor._store.in_unit()
    return copy if copy is not None and copy.device != copy.store.device else None
