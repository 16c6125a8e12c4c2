"""Aliases for names that earlier releases wrote into pickles, and that have since moved or gone."""

import sys

from shardtensor.optim.owned import optimizer
from shardtensor.tensor.quantised import Slot
from shardtensor.training import budget, gather, unit, units, unsharded


class _Dropped:
    """Replaces classes that only a sharded model needs. An unpickled model is not sharded."""


sys.modules["shardtensor.training.owned.optimizer"] = optimizer
vars(units).update(Unit=unit.Unit, Slot=Slot)
vars(unsharded).update(Slot=Slot)
vars(gather).update(Schedule=_Dropped)
vars(budget).update(Budget=_Dropped)
