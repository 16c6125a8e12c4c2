"""The hooks that unshard a module's unit before its forward, and reshard it afterwards.

A unit is the parameters that are gathered together for one module's call. The outermost hook also
begins and ends a *pass*, which orders the ranks' collectives: see [Note: the schedule] in
`schedule/running_pass.py`. The hooks run eagerly, also around a compiled module.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from shardtensor import internals
from shardtensor.comm import callsite, leaving, recording, signals
from shardtensor.errors import UnsupportedError
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import remote, scope
from shardtensor.training import containers, ddp_copies, other_threads
from shardtensor.training.autograd import no_sync
from shardtensor.training.buffers import Buffers
from shardtensor.training.call import Call, recover
from shardtensor.training.kept_views import CallEnd
from shardtensor.training.plain_parameters import require_averaged
from shardtensor.training.schedule import passes
from shardtensor.training.schedule.running_pass import Pass
from shardtensor.training.unit import UNIT, Unit


class _Forward(scope.Scope):
    """The scope of a unit's call. Unlike a plain module's, it includes the module's own hooks."""

    __slots__ = ("covers", "error", "is_beside_training", "own_pass", "unit")
    call: Call

    def __init__(self, unit: Unit, module: nn.Module, frame: FrameType | None) -> None:
        parent = Call.of(scope.innermost())
        super().__init__(unit, frame)
        self.unit, self.call = unit, Call(parent, module, unit)
        # The exception that the caller is handling. Any other in `leave` means this call failed.
        self.error = sys.exc_info()[1]
        self.own_pass: Pass | None = None
        self.is_beside_training, self.covers = False, unit.own_modules

    @property
    def module(self) -> object:
        return self.unit.module


@torch.compiler.disable
def enter(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    unit: Unit = vars(module)[UNIT]
    recover()
    is_outermost = not (internals.in_backward() or any(_running_forwards()))
    if unit.is_entrance and not is_outermost:
        return None
    if internals.in_transform():
        raise UnsupportedError(
            f"{unit.name} is wrapped, and cannot run under a torch.func transform. Call "
            "shardtensor.unwrap() first."
        )
    recording.refuse(unit.name, may_trace=lambda: _is_plain(unit))
    scope.leave(module)
    if is_outermost and torch.is_grad_enabled() and ddp_copies.is_about_to_train(unit):
        ddp_copies.make_whole(module)
        return None
    forward = _Forward(unit, module, callsite.module_call())
    channel, during = unit.channel, None
    if channel is not None and other_threads.is_beside_training(unit, channel):
        forward.is_alone = forward.is_beside_training = True
        forward.call.undo += other_threads.show_to_this_thread(unit)
    else:
        if forward.call.parent is None and unit.settings:
            require_averaged(module)
        during = _join_pass(forward, unit, module)
        forward.call.begin(during)
    moved = None
    if unit.offload is not None and not any(f is not forward for f in _running_forwards()):
        moved = args, kwargs = internals.move_inputs(args, kwargs, unit.offload.device)
    # Without a channel the parameters are plain, as after unpickling, and are not cast.
    if (dtype := unit.input_dtype) and (during or unit.channel or _is_all_in(module, dtype)):
        return containers.cast_floats((args, dict(kwargs)), dtype, forward.call.undo)
    return moved


@torch.compiler.disable
def leave(module: nn.Module, args: Args, output: Any) -> Any:
    unit: Unit = vars(module)[UNIT]
    forward = scope.innermost()
    if not isinstance(forward, _Forward) or forward.owner is not unit:
        return None  # `enter` has skipped this call, or a hook before it has raised
    has_failed, own_pass, call = (
        sys.exc_info()[1] is not forward.error,
        forward.own_pass,
        forward.call,
    )
    call.result = CallEnd(functools.partial(containers.tensors_in, output), call.position)
    _leave_scope(unit, own_pass, has_failed=has_failed)
    if unit.settings and unit.precision.output_dtype:
        output = containers.cast_floats(output, unit.precision.output_dtype, [])
    if torch.is_grad_enabled() and not forward.is_beside_training:
        call.watch_outputs(containers.tensors_in(output), is_outermost=own_pass is not None)
    return output


def serve_forward(unit: Unit) -> None:
    """Take part in the other ranks' forward, without running the module."""
    enter(unit.module, (), {})
    leave(unit.module, (), None)


def before_state_dict(module: object, *_: object) -> None:
    recover()
    unit = vars(module).get(UNIT) if isinstance(module, nn.Module) else None
    sharding = unit.sharding if unit is not None and unit.settings else None
    if sharding is not None and sharding.queue is not None:
        signals.look_for_handlers()
        remote.require_ranks_reachable(sharding.queue.channel)


def _running_forwards() -> Iterator[_Forward]:
    return (current for current in scope.outwards() if isinstance(current, _Forward))


def _leave_scope(unit: Unit, own_pass: Pass | None, *, has_failed: bool) -> None:
    try:
        scope.leave(unit)
    finally:
        if own_pass and not own_pass.is_over:
            with leaving.carrying_an_error() if has_failed else contextlib.nullcontext():
                own_pass.end(has_failed=has_failed)


def _is_all_in(module: nn.Module, dtype: torch.dtype) -> bool:
    return all(p.dtype == dtype for p in module.parameters() if p.is_floating_point())


def _is_plain(unit: Unit) -> bool:
    return not any(u.plan().parameters for u in (unit, *unit.inner))


def _join_pass(forward: _Forward, unit: Unit, module: nn.Module) -> Pass | None:
    """Find or begin the pass that a call runs in. Returns None if the call needs no other rank."""
    plan = unit.plan()
    # `unit.channel` may come from an inner plan, so refresh those.
    for inner in () if plan.parameters else unit.inner:
        if inner.plan().parameters:
            break
    # A unit with no channel has nothing to gather, so it joins the enclosing pass.
    if (channel := unit.channel) is None:
        channels = (outer.unit.channel for outer in _running_forwards())
        return passes.running(next(filter(None, channels), None))
    current = passes.running(channel, may_begin=bool(plan.layout.remote))
    if internals.in_backward():
        return current
    if current is not None:
        no_sync.note_forward(plan.leaves if unit.settings else ())
        return current
    if any(outer.is_alone for outer in _running_forwards()):
        return None
    plans = [plan, *(inner.plan() for inner in unit.inner)]
    is_unsynced = no_sync.note_forward([leaf for p in plans for leaf in p.leaves])
    if unit.budget is not None:
        unit.budget.free_outdated_copies()
    if channel.size == 1:
        return None
    buffers = Buffers(module, unit)
    if not any(p.layout.remote for p in plans) and (
        not buffers.named or any(s.whole is not None for p in plans for s in p.stores)
    ):
        return None
    forward.own_pass, digests = passes.begin_forward(
        channel,
        unit,
        [parameter for p in plans for parameter in p.sharded],
        is_unsynced=is_unsynced,
        facts=0 if unit.has_synced_alone else buffers.digest,
        frame=forward.frame,
    )
    if forward.own_pass is None:  # see [Note: acting alone] in `comm/rounds.py`
        forward.is_alone = True
        buffers.sync_alone(channel)
        return None
    forward.own_pass.before_end.append(recover)
    if passes.SERVING not in digests:  # if some rank has no batch, no rank broadcasts buffers
        buffers.sync(channel, digests, is_unsynced=is_unsynced)
    return forward.own_pass
