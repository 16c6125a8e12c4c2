"""Steps with files that must succeed on every rank, or fail on every rank."""

import contextlib
import shutil
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from shardtensor.comm import world
from shardtensor.comm.agreement import agree
from shardtensor.comm.channel import channel_of
from shardtensor.comm.tree import Merge, Tally
from shardtensor.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DivergenceError,
    MismatchError,
    ShardError,
    UnsupportedError,
)

T = TypeVar("T")


def meet(action: str, payload: Hashable = None) -> Tally[Any]:
    """Wait for all ranks, and return each rank's `payload`."""
    if world.size() == 1:
        return Tally({payload: ((0, 1),)})
    return agree(channel_of(range(world.size())), action, (), payload, can_wait=True)


def merge(action: str, value: T, how: Merge) -> T:
    """Wait for all ranks, and return their values merged by `how`."""
    if world.size() == 1:
        return value
    return agree(channel_of(range(world.size())), action, (), value, merge=how, can_wait=True)


def unions(low: dict[Any, Any], high: dict[Any, Any]) -> dict[Any, Any]:
    """Merge two dictionaries whose values are ordered sets (dictionaries), key by key."""
    return {key: low.get(key, {}) | high.get(key, {}) for key in low | high}


@contextlib.contextmanager
def on_all_ranks(action: str, consequence: str, *, is_slow: bool = False) -> Iterator[None]:
    """Run the body, and raise on all ranks if it fails on any.

    With `is_slow`, a long wait for the other ranks is expected, and is not reported.
    """
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error
    with contextlib.ExitStack() as stack:
        if is_slow and world.size() > 1:
            stack.enter_context(channel_of(range(world.size())).expecting_long_waits())
        is_absence = isinstance(failure, CheckpointNotFoundError)
        reasons = meet(action, None if failure is None else (describe(failure), is_absence))
    if isinstance(failure, DivergenceError | MismatchError | UnsupportedError):
        raise failure
    # Prefer any other failure to "not found", on which a script starts training from scratch.
    for reason in sorted(filter(None, reasons), key=lambda reason: reason[1]):
        text, is_absence = reason
        is_general = is_absence or reasons.is_unanimous
        where = "" if is_general else f" on rank {next(reasons.speakers(reason))}"
        kind = CheckpointNotFoundError if is_absence else CheckpointError
        raise kind(f"Could not {action}{where}: {text} {consequence}") from failure


@contextlib.contextmanager
def staging(folder: Path, action: str, consequence: str) -> Iterator[Path]:
    """Yield an empty folder inside `folder`. What is still in it at the end is removed."""
    path = folder / ".shardtensor-staging"
    with on_all_ranks(action, consequence):
        if world.rank() == 0:
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir(parents=True)
    try:
        yield path
    finally:
        if world.rank() == 0:
            shutil.rmtree(path, ignore_errors=True)


def describe(error: BaseException) -> str:
    """An error in one sentence. Torch reports a full disk only in the context of another error."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError | ShardError):
        cause = cause.__cause__ or cause.__context__
    shown = cause or error
    text = str(shown) if isinstance(shown, ShardError) else f"{type(shown).__name__}: {shown}"
    return text.rstrip(".") + "."
