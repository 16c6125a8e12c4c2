"""Checking that the ranks run the same code.

[Note: agreement]
Nothing assumes that the ranks have done the same things. Each storage has an identity, a hash of
how it was created, and a digest, a running hash of the writes to it. Before data moves, the ranks
hold a meeting: each sends hashes of what it is about to do, and of the identities and digests
involved. That is a few bytes; details are sent only after a difference. Every rank learns the
outcome, so on a difference all of them raise the same error and stay in step.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

from shardtensor.comm import callsite, recording, tree, world
from shardtensor.comm.channel import Channel, Purpose
from shardtensor.comm.rounds import ALONE as ALONE
from shardtensor.comm.tree import Merge, Tally
from shardtensor.errors import DivergenceError, MismatchError

_MOST_SIDES = 8
# A private copy is an unsharded tensor that one rank has made or changed alone: see
# [Note: acting alone] in `rounds.py`. A rank has none, has some, or has some that are due to be
# compared.
NO_COPIES, HAS_COPIES, COPIES_ARE_DUE = range(3)

_SAME_ORDER_REMEDY = (
    "Every rank must use the same sharded tensors in the same order. Put code that differs by "
    "rank inside `with shardtensor.gathered(...):`. If it is a branch in forward, call "
    "`shardtensor.wrap(model)` on a module whose forward contains it. A forward on only some "
    "ranks must be under `torch.no_grad()`. Ranks may make different numbers of forward calls only "
    "on a wrapped model, and then either before one backward or under no_sync(). For different "
    "numbers of steps, use Join."
)
DIVERGENCE_REMEDY = (
    "Each rank applies a write to its own part only, so all must make the same one. If the values "
    "are random, give all ranks the same seed before they are drawn: only torch's generators, and "
    "only inside init() or in a draw into a sharded tensor outside the DDP class, follow the first "
    "rank's. To write on one rank, do it inside `with shardtensor.gathered(params, "
    "modifier_rank=0):`. After a backward under no_sync(), `.grad` is each rank's own, and so is a "
    "write that uses it."
)


_PRIVATE_REMEDY = (
    "A rank may write alone, but the ranks must have the same values again before they train, or "
    "use the tensor together. Put the old values back, or make the same write on all ranks, with "
    "the same seed if it is random. To give all of them one rank's values, enter "
    "`with shardtensor.gathered(params, modifier_rank=0):` on all."
)


class Difference(NamedTuple):
    """A tensor that this rank has changed alone, and a description of the write."""

    name: str
    write: str
    # The number of the sharded storage that was assigned to its `.data`. None for a private copy.
    number: int | None = None


class Subject(Protocol):
    """What agreement needs to know about a storage."""

    number: int | None

    @property
    def digest(self) -> Any: ...
    @property
    def private(self) -> Any: ...
    def describe(self) -> str: ...


def agree(
    channel: Channel,
    action: str,
    subjects: Sequence[Subject] = (),
    payload: Any = None,
    *,
    written: Sequence[Subject] | None = None,
    merge: Merge | None = None,
    identity: int = 0,
    kind: str | None = None,
    can_wait: bool = False,
    is_read: bool = False,
    differences: Callable[[], list[Difference]] | None = None,
) -> Any:
    """Meet the other ranks, and check that all are about to do `action` to the same `subjects`.

    Returns a `Tally` of the ranks' payloads or, with `merge`, all of them merged. Pass a function
    as the payload if its value depends on queued operators. Digests are compared for `written`,
    which defaults to `subjects`. `identity` tells apart calls that have the same `action`, and
    `kind` is compared in place of `action` if given. With `can_wait`, the host may wait for the
    device.

    With `is_read`, this returns `ALONE` if the other ranks do not come for the same read. All ranks
    raise if their `differences` do not match, and a private copy matches nothing. By default those
    are the private copies among `written`.
    """
    say = payload if callable(payload) else lambda: payload
    if channel.size == 1:
        return say() if merge else Tally(channel.say(say()))
    written = subjects if written is None else written

    def purpose() -> str:
        listed = [subject.describe() for subject in subjects[:3]]
        more = f" and {len(subjects) - 3} more" if len(subjects) > 3 else ""
        return f"{action} {', '.join(listed)}{more}".rstrip()

    recording.refuse("A sharded tensor")
    if is_read and (channel.is_handler_or_other_thread() or channel.is_interrupted):
        channel.rounds.was_alone = True
        return ALONE
    intent = hash((tree.checksum(kind or action), identity, *(s.digest.identity for s in subjects)))
    numbers: list[Any] = []
    found: list[Difference] = []

    def message() -> Any:
        numbers[:] = channel.device_numbers.due(channel.meetings, can_wait=can_wait)
        private_copy_state = NO_COPIES if is_read else channel.queue.private_copy_state()
        if differences is not None:
            found[:] = differences()
        elif private_copy_state:
            found[:] = [s.private.difference(s) for s in written if s.private is not None]
        else:
            found.clear()
        marks = [difference.number for difference in found]
        header = (
            intent,
            hash(tuple(subject.digest.value for subject in written)),
            tree.checksum(" ".join(number for number, _, _ in numbers)),
            None if None in marks else hash(tuple(marks)) * bool(marks),
        )
        return (
            header,
            private_copy_state,
            private_copy_state,
            say() if merge else channel.say(say()),
        )

    def merge_messages(low: Any, high: Any) -> Any:
        # Payloads can be merged only if both sides came for the same action.
        header = tuple(a if a == b else None for a, b in zip(low[0], high[0], strict=True))
        is_alike = header[0] == intent and None not in header
        merged = (merge or tree.merge_runs)(low[3], high[3]) if is_alike else None
        return header, min(low[1], high[1]), max(low[2], high[2]), merged

    with channel.lock:
        if channel.running_pass is not None:
            channel.refuse_in_handler(purpose)
            channel.running_pass.before_meeting()
        is_read = is_read and channel.running_pass is None and not channel.is_fake
        if is_read:
            channel.connect(purpose)
            topic = hash((intent, *(subject.number or 0 for subject in subjects)))
            if (merged := channel.rounds.read(topic, message, merge_messages, purpose)) is ALONE:
                return ALONE
        else:
            merged = channel.meet(message, merge_messages, purpose)
            is_forced, (least, most) = merged[0][3] is None, merged[1:3]
            if least and (is_forced or (most == COPIES_ARE_DUE and not channel.running_pass)):
                channel.queue.shard_equal_copies(is_forced=is_forced)
                merged = channel.meet(message, merge_messages, purpose)
        channel.device_numbers.drop(len(numbers))
        (same_intent, state, on_device, marks), _, _, result = merged
        if marks is None:
            _raise_difference(channel, purpose, found)
        if same_intent is None:
            _raise_mismatch(channel, purpose)
        if state is None:
            _raise_divergence(channel, purpose, written)
        if on_device is None:
            _raise_other_numbers(channel, purpose, numbers)
    return result if merge else Tally(result)


def by_rank(channel: Channel, tally: Tally[Any], show: Callable[[Any], str] = str) -> str:
    """List what each rank said, with the ranks that said the same on one line."""
    speakers: dict[str, list[int]] = {}
    for value in tally:
        indices = itertools.islice(tally.speakers(value), _MOST_SIDES + 1)
        speakers.setdefault(show(value), []).extend(channel.ranks[i] for i in indices)
    lines = [f"  {world.describe(sorted(ranks))}: {text}" for text, ranks in speakers.items()]
    return "\n".join(lines[:_MOST_SIDES] + ["  ..."] * (len(lines) > _MOST_SIDES))


def first_difference(channel: Channel, entries: Sequence[str], filler: str) -> tuple[int, str]:
    """The first position at which the ranks' lists differ, and what each has there."""
    lists = channel.exchange(tuple(entries), lambda: "compare their lists")
    rows = itertools.zip_longest(*lists, fillvalue=filler)
    at = next(i for i, row in enumerate(rows) if len(set(row)) > 1)
    return at, by_rank(channel, lists, lambda own: own[at] if at < len(own) else filler)


def _raise_difference(channel: Channel, purpose: Purpose, own: list[Difference]) -> NoReturn:
    sides = channel.exchange(own[0][:2] if own else None, purpose)
    name = next(filter(None, sides))[0]
    listed = by_rank(channel, sides, lambda side: side[1] if side else "no write of its own")
    raise DivergenceError(
        f"The ranks have written different things to {name}.\n{listed}\n"
        f"This was found at {callsite.user_site()}\n{channel.advice}{_PRIVATE_REMEDY}"
    )


def _raise_mismatch(channel: Channel, purpose: Purpose) -> NoReturn:
    sides = channel.exchange(f"came to {purpose()}\n    at {callsite.user_site()}", purpose)
    raise MismatchError(
        f"The ranks are doing different things.\n{by_rank(channel, sides)}\n"
        f"{channel.advice}{_SAME_ORDER_REMEDY}"
    )


def _raise_divergence(channel: Channel, purpose: Purpose, written: Sequence[Subject]) -> NoReturn:
    def where_equal(low: list[Any], high: list[Any]) -> list[Any]:
        return [a if a == b else None for a, b in zip(low, high, strict=False)]

    states = channel.combine([subject.digest.value for subject in written], where_equal, purpose)
    differing = [s for s, state in zip(written, states, strict=False) if state is None]
    for subject in differing:
        subject.digest.is_reported = True
    culprit = next(iter(differing or written), None)
    sides = channel.exchange(culprit.digest.describe() if culprit else "no write", purpose)
    raise DivergenceError(
        f"The ranks have written different things to {culprit.describe() if culprit else 'it'}.\n"
        f"{by_rank(channel, sides)}\nThis was found at {callsite.user_site()}\n"
        f"{channel.advice}{DIVERGENCE_REMEDY}"
    )


def _raise_other_numbers(channel: Channel, purpose: Purpose, numbers: list[Any]) -> NoReturn:
    uses = [f"used {number} in a write to {name}\n    at {site}" for number, name, site in numbers]
    _, sides = first_difference(channel, uses, "made no such write")
    raise DivergenceError(
        f"The ranks have written with different numbers from their devices.\n{sides}\n"
        f"{DIVERGENCE_REMEDY}"
    )
