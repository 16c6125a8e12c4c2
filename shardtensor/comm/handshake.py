"""Agreeing on a token that no earlier restart of the job has used.

[Note: stale keys]
Ranks connect by leaving their addresses in a store, and torchrun keeps that store when it restarts
them. So a rank may find the address of a process that is gone. The restart count cannot tell the
attempts apart, since each host has its own. Instead the first rank picks a random token, which then
prefixes all keys. The token is passed down a tree. Each rank posts a new random key, its question,
and accepts the token only under that key, so it cannot read a stale one.
"""

import secrets
import time
from collections.abc import Iterator

import torch.distributed as dist

from shardtensor.comm import tree
from shardtensor.errors import RankTimeoutError

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.2


def fresh_token(store: dist.Store, name: str, index: int, size: int, seconds: float) -> str:
    """The same new token on each of the `size` ranks that call this with one `name`."""
    token, store = secrets.token_hex(8), dist.PrefixStore(f"shardtensor/{name}", store)
    for hop in tree.hops_from_first(index, size):
        if hop.receives:
            token = _ask(store, str(index), seconds)
        else:
            _answer(store, str(hop.peer), token, seconds)
    return token


def pause(waited: float) -> None:
    """Sleep between two polls of a store. The longer the wait so far, the longer the sleep."""
    time.sleep(min(max(waited / 8, _SHORTEST_PAUSE), _LONGEST_PAUSE))


def _ask(store: dist.Store, asker: str, seconds: float) -> str:
    store.set(asker, question := secrets.token_hex(8))
    for _ in _polls(seconds):
        if store.check([question]):
            break
    token = store.get(question).decode()
    store.set(f"{asker} has {token}", "yes")
    return token


def _answer(store: dist.Store, asker: str, token: str, seconds: float) -> None:
    """Set the token under the asker's latest question, which may be stale, until it confirms."""
    answered = None
    for _ in _polls(seconds):
        # Read the question first, or it could belong to the asker's next handshake.
        question = store.get(asker).decode() if store.check([asker]) else None
        if store.check([f"{asker} has {token}"]):
            return
        if question is not None and question != answered:
            store.set(answered := question, token)


def _polls(seconds: float) -> Iterator[None]:
    """Yield for each poll. `Store.wait` blocks other threads, and cannot await one of two keys."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        yield
        pause(waited)
    raise RankTimeoutError(
        f"The other ranks have not all come within {seconds:g} s. Their own logs may say why."
    )
