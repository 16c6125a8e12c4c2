"""Torch's collectives on a channel's own groups. Callers first check that all ranks agree.

Every function starts a transfer and returns a function that completes it. On a GPU, completing
makes the current stream wait, and not the host.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardtensor import internals
from shardtensor.comm.channel import Channel, Purpose

Finish = Callable[[], None]
# Contiguous tensors, each with the index in the channel of the rank that it goes to or comes from.
Parcels = Sequence[tuple[int, Tensor]]

# Gloo's all-gather and reduce-scatter make hidden copies. Among a few ranks, sends straight into
# place are faster; `benchmarks/transport.py` measures it.
MOST_DIRECT_PEERS = 8


class Traffic:
    """The bytes that this rank sends, assuming ring collectives: since the last step, and in it."""

    since_step = last_step = 0
    # Whether a module has run since the last `optimizer.step()`. If not, the next optimizer's step
    # counts as part of the same training step.
    has_computed = False

    @staticmethod
    def note_step() -> None:
        Traffic.last_step = Traffic.since_step + (0 if Traffic.has_computed else Traffic.last_step)
        Traffic.since_step, Traffic.has_computed = 0, False


def prefers_sends(channel: Channel, device: torch.device) -> bool:
    return channel.size <= MOST_DIRECT_PEERS and channel.backend(device) == "gloo"


def swap(
    channel: Channel, device: torch.device, sends: Parcels, receives: Parcels, purpose: Purpose
) -> Finish:
    """Send and receive. All ranks call this. Between two ranks, tensors pair up in list order."""
    sends = [(peer, _as_bytes(tensor)) for peer, tensor in sends if tensor.numel()]
    receives = [(peer, _as_bytes(tensor)) for peer, tensor in receives if tensor.numel()]

    def start(group: Any, incoming: list[Tensor], outgoing: list[Tensor]) -> list[Any]:
        parcels = [("recv", peer, t) for (peer, _), t in zip(receives, incoming, strict=True)]
        parcels += [("send", peer, t) for (peer, _), t in zip(sends, outgoing, strict=True)]
        if channel.backend(device) != "gloo":
            calls: Any = {"send": dist.isend, "recv": dist.irecv}
            batch = [
                dist.P2POp(calls[how], t, group=group, group_peer=to) for how, to, t in parcels
            ]
            return dist.batch_isend_irecv(batch) if batch else []
        works = []
        for how, peer, tensor in parcels:
            channel.tags[how, peer] += 1
            works.append(getattr(group, how)([tensor], peer, channel.tags[how, peer] % 2**31))
        return works

    Traffic.since_step += sum([tensor.nbytes for _, tensor in sends])
    return _run(channel, device, [t for _, t in receives], [t for _, t in sends], start, purpose)


def all_gather(
    channel: Channel, wholes: list[Tensor], parts: list[Tensor], purpose: Purpose
) -> Finish:
    """Fill flat tensors, `channel.size` times as long as `parts`, in one call."""
    if wholes[0].dtype not in (torch.float32, torch.bfloat16):  # backends lack some dtypes
        wholes, parts = ([t.view(torch.uint8) for t in tensors] for tensors in (wholes, parts))
    device = wholes[0].device

    def start(group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> list[Any]:
        if channel.backend(device) != "gloo":
            return [internals.start_all_gather(group, outputs, inputs)]
        # Gloo's coalesced form corrupts the heap when two run at once, in torch 2.13.
        single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        return [single(*pair, group, async_op=True) for pair in zip(outputs, inputs, strict=True)]

    Traffic.since_step += sum([part.nbytes for part in parts]) * (channel.size - 1)
    return _run(channel, device, wholes, parts, start, purpose)


def reduce_scatter(
    channel: Channel, sums: list[Tensor], wholes: list[Tensor], purpose: Purpose
) -> Finish:
    """Fill `sums` with this rank's chunk of each of `wholes`, added over the ranks, in one call."""
    sums, wholes = list(map(_as_real, sums)), list(map(_as_real, wholes))

    def start(group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> list[Any]:
        return [internals.start_reduce_scatter(group, outputs, inputs)]

    Traffic.since_step += sum([total.nbytes for total in sums]) * (channel.size - 1)
    return _run(channel, sums[0].device, sums, wholes, start, purpose)


def all_reduce(
    channel: Channel, tensors: list[Tensor], purpose: Purpose, op: Any = dist.ReduceOp.SUM
) -> Finish:
    """Reduce flat tensors of one dtype in place, in one call."""

    def start(group: Any, outputs: list[Tensor], _: list[Tensor]) -> list[Any]:
        options = dist.AllreduceCoalescedOptions()
        options.reduceOp = op
        return [group.allreduce_coalesced(outputs, options)]

    Traffic.since_step += 2 * sum(t.nbytes for t in tensors) * (channel.size - 1) // channel.size
    return _run(channel, tensors[0].device, list(map(_as_real, tensors)), [], start, purpose)


def broadcast(channel: Channel, parcels: Parcels, purpose: Purpose) -> Finish:
    """Broadcast each tensor in place from the rank that is paired with it."""

    def start(group: Any, outputs: list[Tensor], _: list[Tensor]) -> list[Any]:
        return [group.broadcast(t, root) for (root, _), t in zip(parcels, outputs, strict=True)]

    tensors = [_as_bytes(tensor) for _, tensor in parcels]
    Traffic.since_step += sum(tensor.nbytes for tensor in tensors)
    return _run(channel, tensors[0].device, tensors, [], start, purpose)


def reduce(channel: Channel, parcels: Parcels, purpose: Purpose) -> Finish:
    """Sum each tensor onto the rank that is paired with it. Elsewhere it is left undefined."""

    def start(group: Any, outputs: list[Tensor], _: list[Tensor]) -> list[Any]:
        return [group.reduce(t, root) for (root, _), t in zip(parcels, outputs, strict=True)]

    tensors = [_as_real(tensor) for _, tensor in parcels]
    Traffic.since_step += sum(tensor.nbytes for tensor in tensors)
    return _run(channel, tensors[0].device, tensors, [], start, purpose)


def all_to_all(
    channel: Channel,
    arrived: Tensor,
    sent: Tensor,
    ins: list[int],
    outs: list[int],
    purpose: Purpose,
) -> Finish:
    """`all_to_all_single` of flat tensors. `outs` splits `sent`, and `ins` splits `arrived`."""

    def start(group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> list[Any]:
        options = dist.distributed_c10d.AllToAllOptions()
        return [group.alltoall_base(outputs[0], inputs[0], ins, outs, options)]

    # Backends lack some dtypes, so each element travels as a row of bytes.
    rows = [_as_bytes(t).view(-1, t.itemsize) for t in (arrived, sent)]
    Traffic.since_step += (sum(outs) - outs[channel.index]) * sent.itemsize
    return _run(channel, sent.device, rows[:1], rows[1:], start, purpose)


def _run(
    channel: Channel,
    device: torch.device,
    outputs: list[Tensor],
    inputs: list[Tensor],
    start: Callable[[Any, list[Tensor], list[Tensor]], list[Any]],
    purpose: Purpose,
) -> Finish:
    is_gloo, targets = channel.backend(device) == "gloo", outputs
    if is_gloo and device.type != "cpu":
        _warn_of_gloo(device.type)
        outputs, inputs = [t.cpu() for t in outputs], [t.cpu() for t in inputs]
    with channel.lock, channel.reporting_failures(purpose, "start to"):
        group = channel.data_group(device, purpose, lazy=channel.size > MOST_DIRECT_PEERS)
        works = start(group, outputs, inputs)

    def wait_for_gloo() -> None:
        limit = channel.timeout
        while works:
            works.pop().wait(limit)

    def finish() -> None:
        with channel.reporting_failures(purpose, "wait to"):
            if is_gloo and works:
                channel.wait(wait_for_gloo, purpose)
            while works:
                works.pop().wait()
        if outputs is not targets:
            for target, arrived in zip(targets, outputs, strict=True):
                target.copy_(arrived)
        inputs.clear()

    return finish


@functools.cache
def _warn_of_gloo(device_type: str) -> None:
    backend = dist.Backend.default_device_backend_map.get(device_type, "its own backend")
    warnings.warn(
        f"Tensors on {device_type} travel through host memory and gloo, which is slow, because the "
        f"process group has no other backend for them. Give each rank a device of its own, and "
        f'call torch.distributed.init_process_group("cpu:gloo,{device_type}:{backend}") first.',
        stacklevel=2,
    )


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _as_real(flat: Tensor) -> Tensor:
    """NCCL has no complex types."""
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
