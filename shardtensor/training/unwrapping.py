"""Finding and removing the `Unit`s that `wrap()` has attached to a model's modules."""

from typing import Any

from torch import nn

from shardtensor.training.schedule import registry
from shardtensor.training.unit import UNIT

# The attribute that `torch.jit.script` calls first on each module. `wrap()` sets it to refuse.
BEFORE_SCRIPT = "__prepare_scriptable__"


def outermost_wrapped(module: nn.Module) -> nn.Module:
    units: list[Any] = list(registry.units.values())
    roots = (u.module for u in units if u.settings and vars(u.module).get(UNIT) is u)
    for root in roots:
        if root is not module and any(inner is module for inner in root.modules()):
            module = root
    return module


def remove_units(module: nn.Module) -> None:
    for submodule in module.modules():
        if (unit := vars(submodule).pop(UNIT, None)) is not None:
            unit.remove()
            vars(submodule).pop(BEFORE_SCRIPT, None)
