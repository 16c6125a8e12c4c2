"""Operands that are numbers on a device, such as a learning rate or a gradient's scale."""

from typing import Any

import torch
from torch import Tensor

from shardtensor.comm import callsite
from shardtensor.tensor.operands import is_device_number
from shardtensor.tensor.storage import Storage, write_position


def compare_later(lists: list[list[Any]], store: Storage) -> None:
    """Note numbers for the ranks to compare later. Reading them off a GPU now would stall it."""
    if store.queue is None or store.device.type == "cpu":
        return
    if numbers := [value for values in lists for value in filter(is_device_number, values)]:
        values = (
            numbers[0]
            if len(numbers) == 1
            else torch.stack([n.view(()) if n.dim() else n for n in numbers])
        )
        channel, site = store.queue.channel, callsite.Site(*write_position())
        channel.device_numbers.add(values, store.name, channel.meetings, site)


def wait_for_scale(found_inf: Tensor) -> None:
    """Wait for `GradScaler`'s non-blocking copies to the CPU, where offloaded gradients are."""
    if Storage.offloaded_from is not None and found_inf.is_cpu:
        torch.accelerator.current_stream(Storage.offloaded_from).synchronize()
