"""The arguments of `wrap()`, and the form in which a pickled model stores them.

A pickle holds builtin types in place of our classes, so that those are free to change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from shardtensor.tensor.quantised import Slot
from shardtensor.training.budget import SharedBudget
from shardtensor.training.offload import Offload
from shardtensor.training.precision import Precision


@dataclass(frozen=True)
class Settings:
    """The arguments of one call of `wrap()`. Earlier releases' pickles name it in `unit.py`."""

    chosen: Sequence[nn.Module] = ()
    is_default_choice: bool = True
    precision: Precision | None = None
    reshard_after_forward: bool = True
    broadcast_buffers: bool = True
    ignored: Sequence[Tensor] = ()
    keep_gathered: int = 0
    offload: Offload | None = None


_RECORDS = {"precision": Precision, "offload": Offload, "settings": Settings}


def as_builtin(value: Any) -> Any:
    """A field of a `Unit`, as a pickle stores it."""
    if isinstance(value, tuple(_RECORDS.values())):
        return {name: as_builtin(part) for name, part in vars(value).items()}
    if isinstance(value, list | frozenset):
        return [tuple(entry) if isinstance(entry, Slot) else entry for entry in value]
    return value


def from_builtins(stored: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Unit`, from those that a pickle of this or an earlier release has."""
    budget = stored.get("budget")
    return _with_records(stored) | {
        "slots": [Slot(*slot) for slot in stored["slots"]],
        "exact": frozenset(Slot(*slot) for slot in stored.get("exact", ())),
        "budget": budget if isinstance(budget, SharedBudget) else None,
    }


def _with_records(fields: dict[str, Any]) -> dict[str, Any]:
    """Turn the dictionaries that `as_builtin` made of dataclasses back into those."""
    records = {
        name: kind(**_with_records(value))
        for name, kind in _RECORDS.items()
        if isinstance(value := fields.get(name), dict)
    }
    return fields | records
