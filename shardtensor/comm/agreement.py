"""Checking that the ranks run the same code.

[Note: agreement]
Nothing assumes that the ranks did the same things. Each storage has an identity, which comes
from its origin, and a running digest of the writes to it. Before data moves, the ranks exchange
what they are about to do, to which identities, with which digests. Every rank sees every
message, so on a difference all of them raise the same error and stay in step.
"""

import collections
from collections.abc import Sequence
from typing import Any, Protocol

from shardtensor.comm import callsite
from shardtensor.comm.channel import Channel
from shardtensor.errors import DivergenceError, MismatchError

_SAME_ORDER_REMEDY = (
    "Every rank must use the same sharded tensors in the same order. Put code that differs by "
    "rank inside `with shardtensor.gathered(...):`. If it is a branch in forward, use "
    "`shardtensor.wrap(model, units=...)` with a unit that contains the whole branch."
)
DIVERGENCE_REMEDY = (
    "Each rank applies a write to its own part only, so all must make the same one. To write on "
    "one rank, do it inside `with shardtensor.gathered(params, modifier_rank=0):`."
)


class Subject(Protocol):
    """What agreement needs to know about a storage."""

    identity: int
    divergence_reported: bool

    @property
    def name(self) -> str: ...
    @property
    def state(self) -> int: ...
    def describe(self) -> str: ...
    def describe_writes(self) -> str: ...


def agree(
    channel: Channel,
    action: str,
    subjects: Sequence[Subject] = (),
    payload: Any = None,
    *,
    written: Sequence[Subject] | None = None,
) -> list[Any]:
    """Meet the other ranks to do `action` to `subjects`, and return each rank's `payload`.

    The writes that must agree are those to `written`, which defaults to `subjects`.
    """
    if len(channel.ranks) == 1:
        return [payload]
    written = subjects if written is None else written

    def purpose() -> str:
        listed = [subject.describe() for subject in subjects[:3]]
        more = f" and {len(subjects) - 3} more" if len(subjects) > 3 else ""
        return f"{action} {', '.join(listed)}{more}".rstrip()

    intent = action, hash(tuple(subject.identity for subject in subjects))
    state = hash(tuple(subject.state for subject in written))
    messages = channel.exchange((intent, state, payload), purpose)
    if any(message[0] != intent for message in messages):
        sides = channel.exchange(f"came to {purpose()}\n    at {callsite.user_site()}", purpose)
        raise MismatchError(
            f"The ranks are doing different things.\n{by_rank(channel, sides)}\n"
            f"{_SAME_ORDER_REMEDY}"
        )
    if any(message[1] != state for message in messages):
        states = channel.exchange([subject.state for subject in written], purpose)
        differing = [s for s, *seen in zip(written, *states, strict=False) if len(set(seen)) > 1]
        for subject in differing:
            subject.divergence_reported = True
        culprit = (differing or written)[0]
        sides = channel.exchange(culprit.describe_writes(), purpose)
        raise DivergenceError(
            f"The ranks have written different things to {culprit.describe()}.\n"
            f"{by_rank(channel, sides)}\nThis was found at {callsite.user_site()}\n"
            f"{DIVERGENCE_REMEDY}"
        )
    return [message[2] for message in messages]


def by_rank(channel: Channel, texts: Sequence[str]) -> str:
    """List what each rank said, with the ranks that said the same on one line."""
    ranks_by_text = collections.defaultdict(list)
    for rank, text in zip(channel.ranks, texts, strict=True):
        ranks_by_text[text].append(str(rank))
    return "\n".join(
        f"  rank{'s' * (len(ranks) > 1)} {', '.join(ranks[:8])}{', ...' * (len(ranks) > 8)}: {text}"
        for text, ranks in ranks_by_text.items()
    )
