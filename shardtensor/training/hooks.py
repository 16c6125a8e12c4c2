"""The forward hooks of a unit. They run eagerly, also around a compiled module."""

from typing import Any

import torch
from torch import nn

from shardtensor import internals
from shardtensor.dispatch import Args, Kwargs
from shardtensor.errors import UnsupportedError
from shardtensor.ops import gradients
from shardtensor.training.call import Call
from shardtensor.training.precision import cast_floats
from shardtensor.training.units import UNIT, Unit


@torch.compiler.disable
def enter(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    unit: Unit = vars(module)[UNIT]
    if internals.in_transform():
        raise UnsupportedError(
            f"{unit.name} is wrapped, and cannot run under a torch.func transform. Call "
            "shardtensor.unwrap() first."
        )
    if unit.is_root:
        gradients.warn_of_plain_parameters()
    with internals.without_subclass_functions():
        call = Call(unit)
        unit.schedule.running.append(call)
        call.begin()
    if unit.precision.param_dtype and unit.precision.cast_forward_inputs:
        return cast_floats((args, kwargs), unit.precision.param_dtype)
    return args, kwargs


@torch.compiler.disable
def leave(module: nn.Module, args: Args, output: Any) -> Any:
    unit: Unit = vars(module)[UNIT]
    running = unit.schedule.running
    if not running or running[-1].unit is not unit:
        return None  # a hook before ours has raised
    try:
        output = running.pop().end(args, output)
    finally:
        if not running and not internals.in_backward():
            unit.schedule.end_pass()
    dtype = unit.precision.output_dtype
    return cast_floats(output, dtype) if dtype and unit.is_root else output
