"""Beginning and ending the passes of [Note: the schedule] with forward and backward."""

import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardtensor import internals
from shardtensor.comm import callsite
from shardtensor.comm.channel import Channel
from shardtensor.training.itinerary import Key
from shardtensor.training.no_sync import unsynced
from shardtensor.training.reduce import Reduce
from shardtensor.training.schedule import Pass, Schedule

# The reductions whose units hold gradients, each with what tells whether more may come soon.
_waiting: dict[Reduce, tuple[Pass, Callable[[], bool]]] = {}
# The callbacks that autograd's engine holds. It drops them if backward fails.
_queued: "weakref.WeakSet[Callable[[], None]]" = weakref.WeakSet()
_MOST_SECONDS_TO_DROP = 1.0


def after_backward(callback: Callable[[], None]) -> None:
    _queued.add(callback)
    internals.after_backward(callback)


def settle_failed_backward() -> None:
    """A device's thread drops the callbacks only a moment after the user has got the error."""
    if not internals.in_backward():
        deadline = time.monotonic() + _MOST_SECONDS_TO_DROP  # another thread's may still be running
        while _queued and time.monotonic() < deadline:
            time.sleep(0.001)


def running(channel: Channel | None, *, may_begin: bool = False) -> Pass | None:
    """The pass that this rank is in. With `may_begin`, backward begins one if there is none."""
    if channel is None:
        return None
    with channel.lock:
        current = Schedule.of(channel).running()
        if current is None and may_begin and internals.in_backward():
            return _begin_backward(channel)
    return current


def begin_forward(
    channel: Channel, name: str, key: int, guess: Callable[[], Sequence[Key]], facts: int
) -> tuple[Pass, set[Any]]:
    frame, thread = callsite.module_call(), threading.get_ident()
    # Torch runs no forward hook after a KeyboardInterrupt.
    is_alive = functools.partial(callsite.is_running, frame, thread) if frame else lambda: True
    current = Pass(channel, f"forward of {name}", is_alive, key)
    itinerary = current.schedule.itinerary(key, guess)
    all_facts = current.begin(itinerary, is_recorded=torch.is_grad_enabled(), facts=facts)
    current.before_end.append(lambda has_failed: _send_rest(current, has_failed))
    return current, all_facts


def await_reduction(reduce: Reduce, during: Pass, is_open: Callable[[], bool]) -> None:
    during.note(reduce, (0, 0))
    _waiting[reduce] = during, is_open


def send_gradients() -> None:
    """Average the gradients of units that backward has left."""
    for reduce, (during, is_open) in list(_waiting.items()):
        if during.is_over or not is_open():
            del _waiting[reduce]
            if not during.is_over:
                reduce.send(during)


def _send_rest(ending: Pass, has_failed: bool) -> None:
    for reduce, (during, _) in list(_waiting.items()):
        if during is ending:
            del _waiting[reduce]
            if not ((has_failed and during.is_backward) or during.is_over):
                reduce.send(during)


def _begin_backward(channel: Channel) -> Pass:
    def end() -> None:
        if not current.is_over:
            current.end()

    def is_alive() -> bool:
        settle_failed_backward()
        return ending() is not None

    ending, is_unsynced = weakref.ref(end), bool(unsynced)
    name = "backward" + " under no_sync()" * is_unsynced
    current = Pass(channel, name, is_alive, 0)
    current.begin(current.schedule.backward_itinerary(is_unsynced))
    current.before_end.append(lambda has_failed: _send_rest(current, has_failed))
    after_backward(end)
    return current
