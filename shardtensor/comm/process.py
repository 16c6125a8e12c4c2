"""The one owner of what shardtensor keeps for a whole process, and of what it changes in torch.

All of that ends with the process group. Torch tells nobody when a group is destroyed, so the end
comes when the next group is first used, or at a module's next call once no sharded tensor is left.
Until then those can still be read, which needs our hooks.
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
        # The shardings on that group. Each sharded tensor holds one.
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
    """A container that is emptied when the process group has ended."""
    _process.containers.append(container)
    return container


def at_end(undo: Undo) -> None:
    _process.undo.append(undo)


def changes_torch(change: Callable[[], Iterable[Undo]]) -> Callable[[], None]:
    """For a function that runs once for each process group, and returns what undoes its changes."""

    @functools.cache
    @functools.wraps(change)
    def once() -> None:
        _process.undo += [once.cache_clear, *change()]

    return once


def note_user(user: object) -> None:
    """`user` belongs to the present default process group."""
    if (group := dist.group.WORLD) is not None and _process.group() is not group:
        _process.end()
        _process.group = weakref.ref(group)
    _process.users.add(user)


def end_if_over() -> bool:
    if is_over := not _process.users and dist.group.WORLD is None:
        _process.end()
    return is_over
