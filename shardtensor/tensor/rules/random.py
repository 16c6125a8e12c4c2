"""The rule for random draws: each rank draws its slice of the single-process stream."""

from typing import Any

import torch

from shardtensor.deferred import evaluate, writes
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.rng import Draw
from shardtensor.rng.kernel import Kernel
from shardtensor.tensor.base import Place
from shardtensor.tensor.dispatch import rule
from shardtensor.tensor.jobs import Job
from shardtensor.tensor.operands import by_name, digest_of
from shardtensor.tensor.queue import queue_for
from shardtensor.tensor.rng_sync import shared_stream

aten = torch.ops.aten

# Torch's MKL kernels for these fill in the order of the indices, and not in that of memory.
_CONTIGUOUS_ONLY = (aten.bernoulli_.float, aten.exponential_.default)


@rule(
    "local",
    aten.uniform_,
    aten.normal_,
    aten.random_,
    aten.log_normal_,
    aten.cauchy_,
    aten.geometric_,
    *_CONTIGUOUS_ONLY,
)
def draw(op: Op, args: Args, kwargs: Kwargs) -> Any:
    tensor, *parameters = args
    store, window = tensor._store, tensor._window
    if store.cuts_for(window) is None or window.dtype != store.dtype:
        return NotImplemented
    if window.dtype.is_complex and op is aten.normal_.default:
        given = by_name(op, args, kwargs)
        torch.view_as_real(tensor).normal_(given["mean"], given["std"] / 2**0.5, **kwargs)
        return tensor
    if window.dtype.is_complex or (op in _CONTIGUOUS_ONLY and not window.is_row_major):
        return NotImplemented

    is_cpu = store.device.type == "cpu"
    if (
        not (is_cpu or window.dense)
        and (window.end - window.offset) * window.dtype.itemsize >= 2**31
    ):
        return NotImplemented  # a GPU splits such a draw by its strides, and not in halves

    contiguous = not is_cpu or op is not aten.normal_.default or tensor.is_contiguous()
    kernel = Kernel(op, tuple(parameters), window.dtype, store.device, contiguous)
    with shared_stream(store, kwargs.get("generator")) as (generator, position, streams):
        values = Draw(kernel, window.numel, generator.get_state())
        streams.jump_over(generator, values)
    write, history = writes.Draw(window, values), hash((digest_of(parameters), position))

    def on_shards(*_: object) -> None:
        store.record(op, window, history, replaces=True)
        store.write(write)

    def on_whole(flat: torch.Tensor) -> None:
        evaluate.apply(write, flat, 0)

    if (queue := queue_for(store, args)) is None:
        on_shards()
    else:
        place, operand_digest = (Place.of_all(store),), hash((history, window.key))
        job = Job(op, place, {}, [store], on_shards, on_whole, operand_digest=operand_digest)
        queue.add(job, overwrites=window.covers(store.numel, store.dtype))
    return tensor
