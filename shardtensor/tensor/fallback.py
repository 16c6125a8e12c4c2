"""The fallback for operators with no rule: gather, run, and write back what changed."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.layout import Window
from shardtensor.tensor import digest, engine, private, scope, transfer
from shardtensor.tensor.base import Place, Placed, Sharded, sharded
from shardtensor.tensor.jobs import Job
from shardtensor.tensor.operands import (
    by_name,
    digest_of,
    name_of,
    replace,
    tensors_in,
    written_names,
)
from shardtensor.tensor.queue import queue_for
from shardtensor.tensor.rng_sync import shared_stream
from shardtensor.tensor.storage import Storage


def gather_and_run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    operands = [t for t in tensors_in(args, kwargs) if isinstance(t, Sharded)]
    written = [t for t in _written(op, by_name(op, args, kwargs)) if isinstance(t, Sharded)]
    # `as_strided` operators may read any part of the storage, not only their operand's elements.
    everything = "as_strided" in name_of(op)
    for tensor in written:
        if tensor._store.private is not None:  # the write will change this copy in place
            tensor._store.settle(to_write=True)
    buffers = _fetch(operands, op, everything=everything, for_writing=bool(written))
    with internals.resolving_lazy_bits():
        plain = {id(t): layout.view_in(t._window, *buffers[t._store]) for t in operands}
        plain_args, plain_kwargs = replace(Sharded, lambda t: plain[id(t)], args, kwargs)
        if not written:
            return op(*plain_args, **plain_kwargs)

        # Leave `out=` arguments out of the hash, since they may hold uninitialised memory.
        inputs = [value for name, value in kwargs.items() if name not in written_names(op)]
        history = 0 if op.namespace == "c10d" else digest_of([*args, *inputs])
        before = {id(t): digest.of_values(plain[id(t)]) for t in written if op.namespace == "c10d"}
        if torch.Tag.nondeterministic_seeded in op.tags:
            with shared_stream(written[0]._store, kwargs.get("generator")) as (_, position, _):
                result = op(*plain_args, **plain_kwargs)
            history = hash((history, position))
        else:
            result = op(*plain_args, **plain_kwargs)
        if op.namespace == "c10d":
            _wait_for(result)
        for tensor in {id(t): t for t in written}.values():
            values = plain[id(tensor)]
            if values.shape != tensor.shape:  # an `out=` argument was resized
                tensor.resize_(values.shape).copy_(values)
                continue
            # A collective's result depends on the other ranks, so hash it and not the arguments.
            change = digest.of_values(values) if op.namespace == "c10d" else history
            if change != before.get(id(tensor)):  # the sender of a broadcast only reads
                write_back(tensor._store, tensor._window, *buffers[tensor._store], op, change)
    originals = {id(plain[id(t)]): t for t in written}
    return replace(Tensor, lambda t: originals.get(id(t), t), (result,), {})[0][0]


def read_values(tensor: Placed, op: object) -> Tensor:
    """Gather one tensor implicitly. The result may share its memory, so do not write to it."""
    buffer, start = _fetch([tensor], op)[tensor._store]
    with internals.without_torch_functions():
        return layout.view_in(tensor._window, buffer, start).detach()


def write_back(
    store: Storage, window: Window, buffer: Tensor, start: int, op: object, change: int | None
) -> None:
    """Copy this rank's part of `window` from a gathered buffer that was written to, to its shard.

    `change` is a hash of the write, which is added to the digest that the ranks compare. It is None
    if only some ranks can know of the write.
    """
    cover = layout.cover(window, store.dtype)

    def record() -> None:
        if change is None:
            store.digest.count_write()
        else:
            store.record(op, window, change)

    def write_own_part(args: Args, *_: object) -> None:
        # Also outside the mesh, where the log of deferred writes would now be out of date.
        store.materialize()
        for box, piece in store.pieces(cover):
            store.view(piece).copy_(args[1][box])
        record()

    args = Place(store, cover), layout.view_in(cover, buffer, start)
    if store.is_resident:  # the buffer may be the storage itself, already written to
        if buffer.data_ptr() != store.resident.data_ptr():
            store.resident.copy_(buffer)
        return record()
    if (queue := queue_for(store)) is not None:
        return queue.add(
            Job(op, args, {}, [store], write_own_part, Tensor.copy_, operand_digest=change)
        )
    if store.private is not None:
        private.require_same([sharded(store, window)])
    write_own_part(args)
    if store.queue is not None:
        store.queue.streams.note_writes()


def _fetch(
    operands: Sequence[Placed],
    op: object,
    *,
    everything: bool = False,
    for_writing: bool = False,
) -> dict[Storage, tuple[Tensor, int]]:
    """Gather into one buffer for each storage, so that operands that overlap still do."""
    windows: dict[Storage, list[Window]] = {}
    for tensor in operands:
        windows.setdefault(tensor._store, []).append(tensor._window)
    computing = scope.is_computing()
    buffers = {}
    for store, wanted in windows.items():
        if computing and not for_writing:
            buffers[store] = engine.current.gather(store, op), 0
        elif computing or everything:
            buffers[store] = transfer.fetch_whole(store, op), 0
        else:
            buffers[store] = transfer.fetch(store, wanted, op)
    return buffers


def _written(op: Op, arguments: Kwargs) -> list[Tensor]:
    """Return the tensors that `op` writes to, including those that its schema omits."""
    if op.namespace == "c10d":
        return tensors_in((), arguments)
    names = written_names(op)
    if "batch_norm" in name_of(op) and arguments.get("training", "backward" not in name_of(op)):
        names += ("running_mean", "running_var")
    return tensors_in([arguments.get(name) for name in names])


def _wait_for(result: Any) -> None:
    for part in result if isinstance(result, tuple) else (result,):
        if isinstance(part, torch.ScriptObject):
            dist.Work.unbox(part).wait()
