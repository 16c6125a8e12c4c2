"""The hooks of a unit's module. They run eagerly, also around a compiled module."""

import sys
from typing import Any

import torch
from torch import nn

from shardtensor import internals
from shardtensor.comm import leaving
from shardtensor.errors import UnsupportedError
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import gradients
from shardtensor.training import call as calls
from shardtensor.training import containers, passes
from shardtensor.training.buffers import Buffers
from shardtensor.training.call import Call
from shardtensor.training.schedule import Pass
from shardtensor.training.unit import UNIT, Unit


@torch.compiler.disable
def enter(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    unit: Unit = vars(module)[UNIT]
    calls.recover()
    running = calls.forwards.calls
    if unit.is_entrance and (running or internals.in_backward()):
        return None
    if internals.in_transform():
        raise UnsupportedError(
            f"{unit.name} is wrapped, and cannot run under a torch.func transform. Call "
            "shardtensor.unwrap() first."
        )
    if unit.settings:
        gradients.warn_of_plain_parameters()
    call = Call(unit)
    running.append(call)
    call.begin(_join_pass(call, module))
    # With no channel the parameters are plain, as after unpickling, and nothing casts them.
    if (dtype := unit.input_dtype) and (call.channel or _is_all_in(module, dtype)):
        return containers.cast_floats((args, dict(kwargs)), dtype, call.undo_casts)
    return None


@torch.compiler.disable
def leave(module: nn.Module, args: Args, output: Any) -> Any:
    unit: Unit = vars(module)[UNIT]
    running = calls.forwards.calls
    depth = next((at for at in reversed(range(len(running))) if running[at].unit is unit), None)
    if depth is None:
        return None  # a hook before ours has raised
    call = running[depth]
    has_failed = sys.exc_info()[1] is not call.outer_error
    try:
        calls.end_calls(depth)
    finally:
        if call.own_pass and not call.own_pass.is_over:
            _end_pass(call.own_pass, has_failed=has_failed)
    if unit.settings and unit.precision.output_dtype:
        output = containers.cast_floats(output, unit.precision.output_dtype, [])
    if torch.is_grad_enabled():
        call.watch_outputs(containers.tensors_in(output))
    call.own_pass = None
    return output


def before_state_dict(*_: object) -> None:
    calls.recover()


def _end_pass(during: Pass, *, has_failed: bool) -> None:
    if has_failed:
        with leaving.carrying_an_error():
            during.end(has_failed=True)
    else:
        during.end()


def _is_all_in(module: nn.Module, dtype: torch.dtype) -> bool:
    return all(p.dtype == dtype for p in module.parameters() if p.is_floating_point())


def _join_pass(call: Call, module: nn.Module) -> Pass | None:
    """The pass that a call runs in. There is none if it needs no other rank."""
    unit = call.unit
    unit.refresh()
    channel = call.channel = unit.channel
    if channel is None:  # a mark in the list of the call around it
        outer = (c.unit.channel for c in reversed(calls.forwards.calls))
        call.channel = next(filter(None, outer), None)
        return passes.running(call.channel)
    if current := passes.running(channel, may_begin=bool(unit.layout.remote)):
        return current
    if internals.in_backward() or channel.size == 1:
        return None
    units = [unit, *unit.inner]
    buffers = Buffers(module, unit)
    if not any(u.refresh() and u.layout.remote for u in units) and (
        not buffers.named or any(member.is_gathered for u in units for member in u.members)
    ):
        return None
    call.own_pass, digests = passes.begin_forward(
        channel, unit.name, unit.key, unit.forward_guess, buffers.digest
    )
    call.own_pass.before_end.append(lambda _: calls.recover())
    buffers.broadcast(channel, is_agreed=len(digests) == 1)
    return call.own_pass
