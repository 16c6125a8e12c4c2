"""Inspecting the Python stack: where the user's code is, and which calls are still running."""

import contextlib
import inspect
import itertools
import linecache
import os
import sys
import threading
from collections.abc import Container, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from shardtensor import internals

_TORCH, _OURS = (os.path.dirname(module.__file__ or "") + os.sep for module in (torch, internals))
_ADD_PARAM_GROUP = inspect.unwrap(torch.optim.Optimizer.add_param_group).__code__
_STANDARD_LIBRARY = os.path.dirname(contextlib.__file__)


class _IsLibrary(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        self[file] = file.startswith((_TORCH, _OURS)) or os.path.dirname(file) == _STANDARD_LIBRARY
        return self[file]


_is_library = _IsLibrary()
# How far a search of the stack goes. Outer frames may differ by how each rank was started.
_MOST_FRAMES = 6
# Caches each instruction's line, which is slow to find. Holding the code keeps its `id` unique.
_lines: dict[tuple[int, int], tuple[int, CodeType]] = {}


class Site(NamedTuple):
    """A place in the user's code; cheap to take, since the line is found only when printed."""

    code: CodeType
    instruction: int

    @property
    def number(self) -> int:
        spans = self.code.co_lines()
        return next((n for start, stop, n in spans if start <= self.instruction < stop and n), 0)

    def __str__(self) -> str:
        source = linecache.getline(self.code.co_filename, self.number).strip()
        place = f"{self.code.co_filename}:{self.number}"
        return f"{place}: {source}" if source else place


def user_site() -> Site:
    """The innermost caller outside torch, shardtensor and the standard library."""
    return Site(*user_position())


def user_position(depth: int = 1) -> tuple[CodeType, int]:
    """The fields of `user_site()`. The search skips `depth` frames, which are known to be ours."""
    try:
        frame = sys._getframe(depth)
    except ValueError:  # a thread of the autograd engine has a short stack
        frame = sys._getframe()
    while _is_library[frame.f_code.co_filename] and frame.f_back is not None:
        frame = frame.f_back
    if _is_library[frame.f_code.co_filename] and internals.in_backward():
        frame = _caller_of_backward() or frame
    return frame.f_code, frame.f_lasti


def is_ours(depth: int) -> bool:
    """Whether the first frame outside torch, from `depth` above the caller on, is shardtensor's."""
    files = (frame.f_code.co_filename for frame in _outwards(sys._getframe(depth + 1)))
    caller = next((file for file in files if not file.startswith(_TORCH)), "")
    return caller.startswith(_OURS)


def _caller_of_backward() -> FrameType | None:
    """The user's frame that waits in `backward()`, which runs a GPU's nodes on another thread."""
    tops = sys._current_frames()
    del tops[threading.get_ident()]  # this frame would refer to itself, and outlive the call
    for top in tops.values():
        is_waiting = False
        for frame in _outwards(top):
            is_waiting |= frame.f_code is internals.BACKWARD_CALL
            if is_waiting and not _is_library[frame.f_code.co_filename]:
                return frame
    return None


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def frame(depth: int) -> FrameType:
    """The frame `depth` calls out from the caller's, to be given to `is_running`."""
    return sys._getframe(depth + 1)


def module_call() -> FrameType | None:
    """The frame of the innermost module call. None where `torch.compile` runs the module."""
    return frame_of(internals.MODULE_CALL)


def is_running(wanted: FrameType, thread: int | None = None) -> bool:
    """Whether the frame `wanted` is still on the stack of `thread`, by default this one."""
    is_own = thread is None or thread == threading.get_ident()
    found = sys._getframe(1) if is_own else sys._current_frames().get(thread or 0)
    while found is not wanted and found is not None:
        found = found.f_back
    return found is wanted


def stack_hash() -> int:
    """A hash of the innermost line numbers of the user's code, equal on ranks at the same place."""
    lines: list[int] = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and len(lines) < _MOST_FRAMES:
        code = frame.f_code
        if not _is_library[code.co_filename]:
            # Hash the line: `f_lasti` changes as the interpreter specialises hot code.
            if (known := _lines.get(key := (id(code), frame.f_lasti))) is None:
                known = _lines[key] = frame.f_lineno or 0, code
            lines.append(known[0])
        frame = frame.f_back
    return hash(tuple(lines))


def innermost_of(codes: Container[CodeType]) -> CodeType | None:
    """Which of `codes` is innermost on this thread's stack, if any is on it."""
    return next((f.f_code for f in _outwards(sys._getframe(1)) if f.f_code in codes), None)


def frame_of(code: CodeType) -> FrameType | None:
    """The innermost frame on this thread's stack that runs `code`."""
    found: FrameType | None = sys._getframe(1)
    while found is not None and found.f_code is not code:
        found = found.f_back
    return found


def class_being_made(*, by_torch: bool) -> type | None:
    """The `Parameter` class that the caller's caller is constructing, if it is constructing one.

    With `by_torch` that frame must be torch's `Parameter.__new__`; otherwise, a subclass's own
    `__new__` that calls `_make_subclass`. Given a sharded tensor, both drop the class that was
    called and pass it to no hook, so it is read from the frame.
    """
    maker = sys._getframe(1).f_back
    if maker is None:
        return None
    is_torchs = maker.f_code is torch.nn.Parameter.__new__.__code__
    is_making = is_torchs == by_torch and "_make_subclass" in maker.f_code.co_names
    made = maker.f_locals.get("cls") if is_making else None
    return made if isinstance(made, type) and issubclass(made, torch.nn.Parameter) else None


def optimizer_being_made() -> torch.optim.Optimizer | None:
    """The optimizer whose `add_param_group` called the torch function that is being handled."""
    nearest = itertools.islice(_outwards(sys._getframe(2)), _MOST_FRAMES)
    return next((f.f_locals["self"] for f in nearest if f.f_code is _ADD_PARAM_GROUP), None)


def find_caller(functions: Container[str]) -> str | None:
    """The innermost of `functions`, each given as `module.name`, that is on this thread's stack."""
    frames = _outwards(sys._getframe(1))
    names = (f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame in frames)
    return next((name for name in names if name in functions), None)
