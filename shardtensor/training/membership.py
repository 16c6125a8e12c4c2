"""What a storage knows of the wrapped unit that gathers it."""

import weakref
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shardtensor.tensor.base import Sharded
from shardtensor.tensor.storage import Storage
from shardtensor.training.precision import Precision


class UnitOfStorage(Protocol):
    """What the files below `unit.py` ask of a `Unit`."""

    precision: Precision
    is_removed: bool

    def drop_plan(self) -> None: ...
    def gather_one(self, store: Storage, op: object) -> Tensor | None: ...
    def follow(self, store: Storage, values_of: Callable[[Storage], Tensor]) -> None: ...
    def follow_requires_grad(self, parameter: Sharded) -> None: ...
    def average_later(self, parameter: Sharded, gradient: Storage, is_new: bool) -> bool: ...


class Membership(NamedTuple):
    """It outlasts the unit's plan, and passes on to a storage that takes this one's place."""

    unit: "weakref.ref[UnitOfStorage]"
    # The dtype and the device that the unit computes with, where a policy or offload sets them.
    dtype: torch.dtype | None
    device: torch.device | None

    def drop_plan(self) -> None:
        if (unit := self.unit()) is not None:
            unit.drop_plan()


def unit_of(store: Storage) -> UnitOfStorage | None:
    unit = store.membership.unit() if isinstance(store.membership, Membership) else None
    return None if unit is None or unit.is_removed else unit


def cast_dtype(store: Storage) -> torch.dtype | None:
    """The dtype that a wrapped model computes with, if a policy makes that another."""
    if not isinstance(found := store.membership, Membership) or found.dtype in (None, store.dtype):
        return None
    return found.dtype if store.dtype.is_floating_point and unit_of(store) else None


def offload_device(store: Storage) -> torch.device | None:
    """The device that a wrapped model computes on, if the storage is offloaded from it."""
    if not isinstance(found := store.membership, Membership) or found.device is None:
        return None
    is_offloaded = store.device.type == "cpu" and found.device != store.device
    return found.device if is_offloaded and unit_of(store) else None


def rounds(dtype: torch.dtype, store: Storage) -> bool:
    """Whether a copy in this dtype loses bits of the storage. See [Note: rounded weights]."""
    return dtype is not store.dtype and torch.promote_types(dtype, store.dtype) is not dtype


def is_rounded(store: Storage) -> bool:
    return rounds(cast_dtype(store) or store.dtype, store)
