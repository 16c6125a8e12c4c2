"""What the rest of shardtensor asks of torch's `Join`. See [Note: joined ranks]."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor

from shardtensor.comm import process
from shardtensor.comm.world import Ranks


class Join(Protocol):
    """One set of ranks, some of which may have run out of batches. See `interop/join.py`."""

    # Whether some have, and this rank trains on.
    is_telling: bool
    # What may explain that the ranks differ or wait.
    advice: str

    def tell(self, function: Any, *args: Any, **kwargs: Any) -> None:
        """Have the joined ranks call a function or an operator, or step an optimizer."""

    def follows_write_to(self, target: Any) -> bool:
        """Whether the joined ranks are to repeat a write to this sharded tensor."""

    def weigh_new(self, gradient: Tensor) -> Tensor:
        """This rank's term of a mean that is taken over all ranks."""

    def weigh_earlier(self, parts: Sequence[Tensor]) -> None:
        """Scale this rank's parts of the gradients that earlier backward passes have left."""

    def still_used(self, unit: int, used: int) -> int:
        """Which of a unit's parameters count as used, as bits, given those that ranks have used."""


by_ranks: dict[Ranks, Join] = process.owned({})


def teller(ranks: Ranks) -> Callable[..., None] | None:
    """`Join.tell`, if some of these ranks have joined and this one has not."""
    join = by_ranks.get(ranks)
    return join.tell if join is not None and join.is_telling else None


def advice(ranks: Ranks) -> str:
    return join.advice if (join := by_ranks.get(ranks)) is not None else ""


@contextlib.contextmanager
def repeating(call: Any) -> Iterator[None]:
    """Have joined ranks make one call, in place of all that the block would tell them."""
    paused = [join for join in by_ranks.values() if join.is_telling]
    for join in paused:
        join.tell(call)
        join.is_telling = False
    try:
        yield
    finally:
        for join in paused:
            join.is_telling = True
