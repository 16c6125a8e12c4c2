"""The interface through which lower layers support torch's `Join`, for uneven inputs.

A joined rank has run out of batches but still holds shards, so it repeats the calls that the other
ranks tell it of. See [Note: joined ranks] in `interop/join.py`, which implements this.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor

from shardtensor.comm import process
from shardtensor.comm.world import Ranks


class Join(Protocol):
    """The state of `Join` for one set of ranks."""

    # Whether some ranks have joined, and this one is still training.
    is_telling: bool
    # A hint for error messages about ranks that differ or wait.
    advice: str

    def tell(self, function: Any, *args: Any, **kwargs: Any) -> None:
        """Have the joined ranks call a function or an operator, or step an optimizer."""

    def follows_write_to(self, target: Any) -> bool:
        """Whether the joined ranks are to repeat a write to this sharded tensor."""

    def weigh_new(self, gradient: Tensor) -> Tensor:
        """Scale this rank's gradient so that a mean over all ranks gives DDP's result."""

    def weigh_earlier(self, parts: Sequence[Tensor]) -> None:
        """Rescale this rank's shards of accumulated gradients, as DDP's next average would."""

    def still_used(self, unit: int, used: int) -> int:
        """Given a bit mask of a unit's used parameters, add those that joined ranks claim."""


by_ranks: dict[Ranks, Join] = process.owned({})


def teller(ranks: Ranks) -> Callable[..., None] | None:
    """`Join.tell`, if some of these ranks have joined and this one has not."""
    join = by_ranks.get(ranks)
    return join.tell if join is not None and join.is_telling else None


def advice(ranks: Ranks) -> str:
    return join.advice if (join := by_ranks.get(ranks)) is not None else ""


@contextlib.contextmanager
def repeating(call: Any) -> Iterator[None]:
    """Have joined ranks make `call`, and do not tell them of the calls inside the block."""
    paused = [join for join in by_ranks.values() if join.is_telling]
    for join in paused:
        join.tell(call)
        join.is_telling = False
    try:
        yield
    finally:
        for join in paused:
            join.is_telling = True
