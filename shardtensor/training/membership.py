"""What a storage knows of its unit: the group of parameters that `wrap()` gathers it with."""

import weakref
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shardtensor.tensor.base import Sharded
from shardtensor.tensor.storage import Storage
from shardtensor.training.precision import Precision


class UnitOfStorage(Protocol):
    """The part of `Unit` that is used by files which `unit.py` imports."""

    precision: Precision
    is_removed: bool

    def drop_plan(self) -> None: ...
    def gather_one(self, store: Storage, op: object) -> Tensor | None: ...
    def follow(self, store: Storage, values_of: Callable[[Storage], Tensor]) -> None: ...
    def follow_requires_grad(self, parameter: Sharded) -> None: ...
    def average_later(self, parameter: Sharded, gradient: Storage, is_new: bool) -> bool: ...


class Membership(NamedTuple):
    """Set on a storage. It outlasts the unit's plan, and passes to a storage that replaces this."""

    unit: "weakref.ref[UnitOfStorage]"
    # The dtype and device of the gathered copy, if a precision policy or offload sets them.
    dtype: torch.dtype | None
    device: torch.device | None

    def drop_plan(self) -> None:
        if (unit := self.unit()) is not None:
            unit.drop_plan()


def unit_of(store: Storage) -> UnitOfStorage | None:
    unit = store.membership.unit() if isinstance(store.membership, Membership) else None
    return None if unit is None or unit.is_removed else unit


def cast_dtype(store: Storage) -> torch.dtype | None:
    """The dtype that a precision policy casts the storage to, or None if it is not cast."""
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
    """Whether a copy in `dtype` loses bits. See [Note: rounded weights] in `rounding.py`."""
    return dtype is not store.dtype and torch.promote_types(dtype, store.dtype) is not dtype


def is_rounded(store: Storage) -> bool:
    return rounds(cast_dtype(store) or store.dtype, store)
