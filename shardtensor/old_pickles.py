"""The names that earlier releases have put into pickles, and that have moved or gone since."""

import sys

from shardtensor.optim.owned import optimizer
from shardtensor.tensor.quantised import Slot
from shardtensor.training import budget, gather, unit, units, unsharded


class _Dropped:
    """What only a sharded model needs. An unpickled one is plain, until it is wrapped again."""


sys.modules["shardtensor.training.owned.optimizer"] = optimizer
vars(units).update(Unit=unit.Unit, Slot=Slot)
vars(unsharded).update(Slot=Slot)
vars(gather).update(Schedule=_Dropped)
vars(budget).update(Budget=_Dropped)
