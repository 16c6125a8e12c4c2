"""The owner of shardtensor's process-wide state, and of the hooks that it installs in torch.

All of that is reset after the default process group is destroyed. Torch has no callback for that,
so the reset comes when the next group is first used, or at the next module call once no sharded
tensor is left. Until then the remaining sharded tensors can still be read, which needs our hooks.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

import torch.distributed as dist


class _Clearable(Protocol):
    def clear(self) -> None: ...


C = TypeVar("C", bound=_Clearable)
Undo = Callable[[], object]


class _Process:
    def __init__(self) -> None:
        self.group: Callable[[], object] = lambda: None
        # The `Sharding` objects of that group. Each sharded tensor holds one.
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self.containers: list[_Clearable] = []
        self.undo: list[Undo] = []

    def end(self) -> None:
        while self.undo:
            self.undo.pop()()
        for container in self.containers:
            container.clear()


_process = _Process()


def owned(container: C) -> C:
    """Register `container` to be emptied at the reset, and return it."""
    _process.containers.append(container)
    return container


def at_end(undo: Undo) -> None:
    _process.undo.append(undo)


def changes_torch(change: Callable[[], Iterable[Undo]]) -> Callable[[], None]:
    """Make `change` run once for each process group. It returns callbacks that undo its work."""

    @functools.cache
    @functools.wraps(change)
    def once() -> None:
        _process.undo += [once.cache_clear, *change()]

    return once


def note_user(user: object) -> None:
    """Record that `user` needs the current default group. Reset first if that group is new."""
    if (group := dist.group.WORLD) is not None and _process.group() is not group:
        _process.end()
        _process.group = weakref.ref(group)
    _process.users.add(user)


def end_if_over() -> bool:
    """Reset if the default group and all its users are gone, and return whether they are."""
    if is_over := not _process.users and dist.group.WORLD is None:
        _process.end()
    return is_over
