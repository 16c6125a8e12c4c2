"""Finding or beginning the pass (one forward or backward of a model) that this rank is in.

See [Note: the schedule] in `running_pass.py`. Ranks that want different passes take turns: see
[Note: turns] in `turns.py`.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm import callsite, joined, signals
from shardtensor.comm.agreement import agree
from shardtensor.comm.channel import Channel, channel_of
from shardtensor.comm.verdicts import Stance
from shardtensor.comm.world import Ranks
from shardtensor.construct import whole_tensors
from shardtensor.tensor import building, private
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.storage import Storage
from shardtensor.training.autograd.backward import Backward
from shardtensor.training.autograd.leaf import Leaf
from shardtensor.training.gather import Layout, gather_outside_pass, only_values
from shardtensor.training.schedule import registry, turns
from shardtensor.training.schedule.registry import Schedule, ScheduledUnit
from shardtensor.training.schedule.running_pass import Pass
from shardtensor.training.schedule.turns import Kind, Need, Turn

# The `facts` of a rank that takes part in a forward with no batch. No checksum is negative.
SERVING = -1


class _Thread(threading.local):
    # The channel whose ranks are all inside `generate`. They take turns even without gradients.
    generating: Channel | None = None


thread = _Thread()


def running(channel: Channel | None, *, may_begin: bool = False) -> Pass | None:
    """The pass that this rank is in. With `may_begin`, backward begins one if there is none."""
    if (
        channel is None
        or (not torch.is_grad_enabled() and channel.is_handler_or_other_thread())
        or signals.in_handler()
    ):
        return None
    with channel.lock:
        current = Pass.running_on(channel)
        if current is None and may_begin and internals.in_backward():
            return _begin_backward(channel)
    return current


def begin_forward(
    channel: Channel,
    unit: ScheduledUnit,
    parameters: Sequence[Sharded],
    *,
    is_unsynced: bool,
    facts: int,
    frame: FrameType | None,
) -> tuple[Pass | None, frozenset[int]]:
    """Begin a forward pass. Returns it with the ranks' `facts`, or None if this rank is alone.

    Torch runs no hook after a KeyboardInterrupt, so only `frame` tells whether the call still runs.
    """
    own = threading.get_ident()
    is_alive = functools.partial(callsite.is_running, frame, own) if frame else lambda: True
    queue: Any = channel.queue
    is_recorded = torch.is_grad_enabled()
    with internals.without_torch_functions():
        trained = next(filter(internals.requires_grad, parameters), None)
    # Autograd records a custom function, such as a reentrant checkpoint, with grad mode off.
    trained = trained if is_recorded or internals.in_custom_forward() else None
    is_read = trained is None and not (internals.in_custom_forward() or building.now.ranks)

    def compared() -> Iterable[Sharded]:
        """Only trained weights. A frozen one may differ by rank, as it may under DDP."""
        return (p for p in parameters if p.requires_grad) if queue.copies and not is_read else ()

    if is_read and not channel.is_handler_or_other_thread():
        queue.settle_all(Stance.NEEDS_VALUE)
    if _lacks_shards(parameters, is_read):
        return None, frozenset()
    need = Need(Kind.UNSYNCED_FORWARD if is_unsynced else Kind.FORWARD, unit.key)
    options = {
        "is_recorded": is_recorded,
        "facts": facts,
        "is_read": is_read and thread.generating is not channel,
        "differences": lambda: private.differences(compared()),
    }
    current, turn = _in_turn(
        channel, need, lambda: _try_forward(channel, need, unit, is_alive, **options)
    )
    if turn is None:
        return None, frozenset()
    private.note_agreement(compared())
    if trained is not None:
        current.schedule.awaiting_backward[unit.key] = Leaf.of(trained)
    return current, turn.value


def wait_for_turn(channel: Channel, need: Need, action: str) -> None:
    """Serve the other ranks until it is the turn of `need`, which is not a pass."""
    while (turn := turns.meet(channel, need, action)) is not None and turn.first != need:
        _serve(channel, turn.first)


def gather_in_turn(store: Storage, op: object) -> Tensor:
    """Gather one storage outside a pass."""
    store.materialize()
    channel = store.sharding.channel(is_for_reading=True)
    with channel.lock:
        wait_for_turn(channel, Need(Kind.STORAGE, store.number or 0), f"gather {store.describe()}")
        return _gather(store, op)


def _gather(store: Storage, op: object) -> Tensor:
    layout = Layout([(store, store.dtype)])
    return only_values(gather_outside_pass(layout, op, "gather a weight", is_read=False))


def _in_turn(
    channel: Channel, need: Need, attempt: Callable[[], tuple[Pass, Turn | None]]
) -> tuple[Pass, Turn | None]:
    while True:
        current, turn = attempt()
        if turn is None or turn.is_unanimous:
            return current, turn
        if turn.first != need:
            _serve(channel, turn.first)


def _serve(channel: Channel, need: Need) -> None:
    """Take part in what other ranks need, with no batch of this rank's own."""
    if need.kind == Kind.STORAGE and isinstance(
        store := channel.registry.owner(need.number), Storage
    ):
        _gather(store, "another rank's forward")
    elif need.kind in turns.BACKWARDS.values():
        _try_backward(channel, need, lambda: True)[0].end()
    elif need.kind != Kind.STORAGE and (unit := registry.units.get(need.number)) is not None:
        _try_forward(channel, need, unit, lambda: True, facts=SERVING)[0].end()
    else:
        agree(channel, "serve a model that this rank has not wrapped")  # raises on all ranks


def _try_forward(
    channel: Channel, need: Need, unit: ScheduledUnit, is_alive: Callable[[], bool], **options: Any
) -> tuple[Pass, Turn | None]:
    name = f"forward of {unit.name}" + " under no_sync()" * (need.kind == Kind.UNSYNCED_FORWARD)
    current = Pass(channel, need, name, is_alive)
    order = current.schedule.peek(unit.key, unit.forward_guess)
    if (turn := current.begin(order, **options)) is not None and turn.is_unanimous:
        current.schedule.remember(unit.key, order)
        current.schedule.last_forward = unit.key
    return current, turn


def _try_backward(
    channel: Channel, need: Need, is_alive: Callable[[], bool]
) -> tuple[Pass, Turn | None]:
    current = Pass(channel, need, "backward", is_alive)
    guess, is_second = current.schedule.backward_guess()
    order = current.schedule.peek(kind := (guess, is_second, int(need.kind)), lambda: guess)
    if (turn := current.begin(order)) is not None and turn.is_unanimous:
        current.schedule.remember(kind, order)
        current.schedule.note_backward(guess)
    return current, turn


def _lacks_shards(parameters: Sequence[Sharded], is_read: bool) -> bool:
    """Whether this rank must run the forward alone, as it has weights that no other rank has.

    One such weight is enough for a forward that only reads. One that trains needs all to be such.
    """
    if not parameters or (first := parameters[0]._store).queue is None:
        return False
    if first.number is None:
        first.settle()
    if not first.queue.copies:
        return False
    if is_read:
        # This call gives back the shards in place of private copies, where it can.
        private.differences(parameters)
        return any(p._replaced is not None or p._store.number is None for p in parameters)
    return all(p._replaced is None and p._store.number is None for p in parameters)


def _begin_backward(channel: Channel) -> Pass:
    def end() -> None:
        if not current.is_over:
            current.end()

    schedule, backward = Schedule.of(channel), Backward.current()
    is_partial = internals.is_backward_for_chosen_inputs()
    # A backward that averages any model's gradients must wait for the other ranks' forwards.
    is_unsynced = {leaf.is_unsynced for leaf in schedule.awaiting_backward.values()} == {True}
    need = Need(turns.BACKWARDS[is_unsynced, is_partial])
    if not is_partial:
        schedule.awaiting_backward = {}
    if (tell := joined.teller(channel.ranks)) is not None:
        tell(_serve_joined, channel.ranks, int(need.kind))
    current, _ = _in_turn(channel, need, lambda: _try_backward(channel, need, backward.is_running))
    backward.afterwards += end, whole_tensors.after_backward
    return current


def _serve_joined(ranks: Ranks, kind: int) -> None:
    """Run on a rank that is out of batches. See [Note: joined ranks] in `interop/join.py`."""
    Schedule.of(channel := channel_of(ranks)).awaiting_backward = {}
    _serve(channel, Need(kind))
