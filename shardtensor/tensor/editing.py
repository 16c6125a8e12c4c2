"""Whether a call edits a model or computes with it.

[Note: editing and computing]
Initialisers, surgery and optimizers do the same on every rank, so their results can stay sharded.
In forward and backward each rank has its own batch, lengths and dropout, and a sharded
`w * x.std().item()` would mix the ranks' data. There only views stay sharded. A call computes if
a module call or backward is running. Outside those it does if autograd records it, and it makes
noise, meets an activation or is part of a module's method; `torch_function.py` looks for that.
"""

import threading

from shardtensor import internals
from shardtensor.comm import callsite


class _Current(threading.local):
    decision: "Decision | None" = None


_current = _Current()


class Decision:
    """Lasts for one operator, with those that its rule calls, so that they all get one answer."""

    answer: bool | None = None

    def __enter__(self) -> None:
        self._outer = _current.decision
        _current.decision = self._outer or self

    def __exit__(self, *_: object) -> None:
        _current.decision = self._outer


def is_computing() -> bool:
    decision = _current.decision or Decision()
    if decision.answer is None and internals.in_backward():
        decision.answer = not internals.is_accumulating_gradient()
    elif decision.answer is None:
        decision.answer = callsite.module_call() is not None
    return decision.answer
