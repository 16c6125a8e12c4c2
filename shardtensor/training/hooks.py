"""The hooks of a unit's module. They run eagerly, also around a compiled module."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardtensor import internals
from shardtensor.comm import callsite, leaving, recording, signals
from shardtensor.errors import UnsupportedError
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import remote, scope
from shardtensor.training import containers
from shardtensor.training.autograd import kept_views, no_sync
from shardtensor.training.buffers import Buffers
from shardtensor.training.call import Call, recover
from shardtensor.training.plain_parameters import require_averaged
from shardtensor.training.schedule import generation, passes
from shardtensor.training.schedule.order import Pass
from shardtensor.training.unit import UNIT, Unit


class _Forward(scope.Scope):
    """The scope of a unit's call. Unlike a plain module's, it includes the module's own hooks."""

    __slots__ = ("error", "own_pass", "position")

    def __init__(self, unit: Unit) -> None:
        parent = Call.of(scope.innermost())
        super().__init__(unit, callsite.module_call())
        self.call = Call(parent, unit)
        self.position = internals.graph_position()
        # The exception that the caller is handling, if any. Another at the end is this call's.
        self.error = sys.exc_info()[1]
        self.own_pass: Pass | None = None

    @property
    def module(self) -> object:
        return self.call.unit.module


@torch.compiler.disable
def enter(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    unit: Unit = vars(module)[UNIT]
    recover()
    if unit.is_entrance and (internals.in_backward() or any(_running_forwards())):
        return None
    if internals.in_transform():
        raise UnsupportedError(
            f"{unit.name} is wrapped, and cannot run under a torch.func transform. Call "
            "shardtensor.unwrap() first."
        )
    recording.refuse(unit.name, may_trace=lambda: unit.sharding is None)  # its weights are plain
    scope.leave(module)
    forward = _Forward(unit)
    if forward.call.parent is None and unit.settings:
        require_averaged(module)
    during = _join_pass(forward, unit, module)
    forward.call.begin(during)
    moved = None
    if unit.offload is not None and not any(f is not forward for f in _running_forwards()):
        moved = args, kwargs = internals.move_inputs(args, kwargs, unit.offload.device)
    # With no channel the parameters are plain, as after unpickling, and nothing casts them.
    if (dtype := unit.input_dtype) and (during or unit.channel or _is_all_in(module, dtype)):
        return containers.cast_floats((args, dict(kwargs)), dtype, forward.call.undo)
    return moved


@torch.compiler.disable
def leave(module: nn.Module, args: Args, output: Any) -> Any:
    unit: Unit = vars(module)[UNIT]
    forward = scope.innermost()
    if not isinstance(forward, _Forward) or forward.owner is not unit:
        return None  # it is an entrance inside another call, or a hook before ours has raised
    has_failed, own_pass = sys.exc_info()[1] is not forward.error, forward.own_pass
    try:
        if torch.is_grad_enabled() and not has_failed and unit.has_viewed_memory():
            kept_views.release(unit, containers.tensors_in(output), forward.position)
    finally:
        _leave_scope(unit, own_pass, has_failed=has_failed)
    if unit.settings and unit.precision.output_dtype:
        output = containers.cast_floats(output, unit.precision.output_dtype, [])
    if torch.is_grad_enabled():
        outputs = containers.tensors_in(output)
        forward.call.watch_outputs(outputs, forward.position, is_outermost=own_pass is not None)
    return output


def serve_forward(unit: Unit) -> None:
    """Take part in a forward of the other ranks, with no batch."""
    enter(unit.module, (), {})
    leave(unit.module, (), None)


def before_state_dict(module: object, *_: object) -> None:
    recover()
    unit = vars(module).get(UNIT) if isinstance(module, nn.Module) else None
    sharding = unit.sharding if unit is not None and unit.settings else None
    if sharding is not None and sharding.party is not None:
        signals.look_for_handlers()
        remote.require_all_there(sharding.party.channel)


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


def _join_pass(forward: _Forward, unit: Unit, module: nn.Module) -> Pass | None:
    """The pass that a call runs in. There is none if it needs no other rank."""
    unit.refresh()
    if (channel := unit.channel) is None:  # a mark in the list of the call around it
        channels = (outer.call.unit.channel for outer in _running_forwards())
        return passes.running(next(filter(None, channels), None))
    current = passes.running(channel, may_begin=bool(unit.layout.remote))
    if internals.in_backward():
        return current
    if current is not None:
        _note_forward([unit] if unit.settings else [])
        return current
    if any(outer.is_alone for outer in _running_forwards()):
        return None
    units = [unit, *unit.inner]
    defers = _note_forward(units)
    if channel.size == 1:
        return None
    buffers = Buffers(module, unit)
    if not any(u.refresh() and u.layout.remote for u in units) and (
        not buffers.named or any(member.is_gathered for u in units for member in u.members)
    ):
        return None
    generation.before_forward(channel, unit.key)
    name = f"forward of {unit.name}" + " under no_sync()" * defers
    facts = 0 if unit.has_synced_alone else buffers.digest
    forward.own_pass, digests = passes.begin_forward(
        channel,
        name,
        unit.key,
        unit.transfers.forward_guess,
        facts,
        lambda: (member.parameter for u in units for member in u.members),
        forward.frame,
    )
    if forward.own_pass is None:  # see [Note: acting alone]
        forward.is_alone = True
        if buffers.named and not unit.has_synced_alone:
            buffers.share_alone(channel, unit.key)
            unit.has_synced_alone = unit.settings is not None and unit.settings.broadcast_buffers
        if unit.settings is not None and not unit.settings.broadcast_buffers:
            unit.syncs_buffers = False
        return None
    forward.own_pass.before_end.append(recover)
    # As in DDP, a forward that leads to no averaging is followed by one with no broadcast.
    is_wanted = unit.settings is not None and unit.settings.broadcast_buffers
    unit.syncs_buffers = is_wanted and torch.is_grad_enabled() and not defers
    unit.has_synced_alone = False
    if digests != {0}:  # or else all ranks have run the forward that was to broadcast, apart
        buffers.broadcast(channel, is_agreed=len(digests) == 1)
    return forward.own_pass


def _note_forward(units: list[Unit]) -> bool:
    return no_sync.note_forward([member.parameter for unit in units for member in unit.members])
