"""Seeing and forbidding gathers.

The settings belong to the process and not to a thread, because backward may run on another one.
"""

import contextlib
import functools
import os
import re
import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from shardtensor.comm import callsite, world
from shardtensor.errors import GatherError, GatherWarning, UsageError

Mode = Literal["auto", "allow", "warn", "raise"]
Kind = Literal["gather", "reduce", "scatter"]

_MODE_VARIABLE = "SHARDTENSOR_ON_GATHER"
LARGE_BYTES = 4 << 20


@dataclass(frozen=True)
class Event:
    """One transfer of tensor data between ranks."""

    kind: Kind
    op: str
    name: str
    nbytes: int
    line: str


@dataclass(eq=False)
class Trace:
    """The transfers made inside a `trace()` block."""

    events: list[Event] = field(default_factory=list)


_traces: list[Trace] = []
_modes: list[str] = []
_has_told_of_copies = False
_warned: set[callsite.Site] = set()
# For each optimizer that has gathered a whole tensor: the first step in which it did.
_first_steps: "weakref.WeakKeyDictionary[object, object]" = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Record every transfer of tensor data in the `.events` of the object that this yields."""
    record = Trace()
    _traces.append(record)
    try:
        yield record
    finally:
        _traces.remove(record)


@contextlib.contextmanager
def on_gather(mode: Mode) -> Iterator[None]:
    """Choose what happens when an operator gathers a sharded tensor without being asked to.

    `"allow"` gathers, `"warn"` also warns, and `"raise"` raises `GatherError` instead. `"auto"`
    warns once for each line about gathers of 4 MiB or more outside forward and backward.
    The default is `$SHARDTENSOR_ON_GATHER`, or else `"auto"`.
    """
    _modes.append(_checked(mode, "on_gather()"))
    try:
        yield
    finally:
        _modes.pop()


def is_on() -> bool:
    return bool(_traces)


def record(kind: Kind, op: object, name: str, nbytes: int) -> None:
    if _traces:
        event = Event(kind, str(op), name, nbytes, str(callsite.user_site()))
        for open_trace in _traces:
            open_trace.events.append(event)


def permit_gather(
    op: object, name: str, shape: Sequence[int], nbytes: int, whole: bool, is_computing: bool
) -> None:
    """Apply the `on_gather` mode to an implicit gather that is about to happen."""
    mode = _mode()
    if mode == "allow":
        return
    if mode == "auto" and (nbytes < LARGE_BYTES or is_computing):
        return
    site = callsite.user_site()
    size = f"{format_shape(shape)}, {format_bytes(nbytes)}"
    need = f"{op} needs {'all' if whole else 'part'} of {name} ({size})"
    remedy = f'\n  at {site}\nAllow it here with `with shardtensor.on_gather("allow"):`.'
    if mode == "raise":
        raise GatherError(f'{need}, and gathers are set to "raise".{remedy}')
    if mode == "warn" or site not in _warned:
        _warned.add(site)
        message = f"{need}, so every rank gathers it.{remedy}"
        warnings.warn_explicit(message, GatherWarning, site.code.co_filename, site.number)


def note_private_copies(site: callsite.Site) -> None:
    global _has_told_of_copies
    if _mode() != "allow" and not _has_told_of_copies:
        _has_told_of_copies = True
        warnings.warn_explicit(
            f"This rank now holds over {format_bytes(LARGE_BYTES)} of sharded tensors whole, since "
            f"it has made or changed them alone.\n  at {site}\nThat is the memory that DDP takes. "
            "They stay sharded if all ranks run the same lines. Allow it here with "
            '`with shardtensor.on_gather("allow"):`.',
            GatherWarning,
            site.code.co_filename,
            site.number,
        )


def warn_on_first_rank(message: str) -> None:
    """Show a warning on rank 0. The others hide theirs, but with `-W error` all raise together."""
    if world.rank():
        warnings.filterwarnings("ignore", re.escape(message), append=True)
    warnings.warn(message, stacklevel=2)


def note_gather_in_step(optimizer: object, step: object) -> None:
    """Warn if an optimizer gathers a whole tensor in a second `step`, and so probably in all."""
    if _first_steps.setdefault(optimizer, step) is not step and _mode() != "allow":
        _suggest_owners(type(optimizer).__name__)


@functools.cache
def _suggest_owners(name: str) -> None:
    warnings.warn(
        f"{name} gathers whole tensors at every step, so every rank repeats its arithmetic. If it "
        f"treats each tensor separately, shardtensor.WholeTensorOptimizer(params, {name}, ...) "
        "computes each update on one rank.",
        GatherWarning,
        stacklevel=1,
    )


def format_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{round(count, 1):g} {unit}"
        count /= 1024
    return f"{round(count, 1):g} TiB"


def _mode() -> str:
    return _modes[-1] if _modes else _checked(os.getenv(_MODE_VARIABLE) or "auto", _MODE_VARIABLE)


def _checked(mode: str, source: str) -> str:
    if mode not in get_args(Mode):
        choices = ", ".join(map(repr, get_args(Mode)))
        raise UsageError(f"{source} got {mode!r}. Use one of {choices}.")
    return mode
