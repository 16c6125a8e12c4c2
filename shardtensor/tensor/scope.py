"""Whether an operator edits a model or computes with it.

[Note: editing and computing]
Initialisers, model surgery and optimizers *edit*: they do the same on every rank, so their results
can stay sharded. Forward and backward *compute*: each rank has its own batch, lengths and dropout,
and a sharded `w * x.std().item()` would mix the ranks' data. There only views stay sharded.

Hooks keep a stack of scopes for each thread: a module's call computes, and an optimizer's step
edits, wherever it is called from. With no scope, an operator computes if autograd is running it, in
backward or in a custom function's forward.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Container, Iterator
from types import FrameType
from typing import Any, Protocol

import torch
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks

from shardtensor import internals
from shardtensor.comm import callsite, process, signals
from shardtensor.comm.sections import Section
from shardtensor.comm.transport import Traffic
from shardtensor.tensor import refusals

_HOOK_KEY = "shardtensor"


class Ending(Protocol):
    def end(self) -> None: ...


class LocalStep(Protocol):
    """An optimizer's step that runs on this rank's shards. See `optim/local_step.py`."""

    # The object that is passed to `step` as `self`, in place of the optimizer.
    proxy: torch.optim.Optimizer

    def prepare(self) -> None:
        """Called when the gradients are final, just before the update."""


# By optimizer class: the function that makes its `LocalStep`. `optim/` fills this in.
local_steps: dict[type, Callable[[torch.optim.Optimizer], LocalStep]] = {}


class Scope:
    """One call of a module, or one step of an optimizer."""

    __slots__ = ("backward", "call", "frame", "is_alone", "is_editing", "outer", "owner", "section")

    # The `id`s of the modules whose calls inside this one need no scope of their own.
    covers: Container[int] = ()

    def __init__(self, owner: object, frame: FrameType | None, is_editing: bool = False) -> None:
        self.owner, self.is_editing = owner, is_editing
        # Torch runs no hook after a KeyboardInterrupt, so only the frame shows that a call is over.
        self.frame = frame
        self.backward = internals.backward_id()
        # The engine's record of the call, once it uses a weight. Leaving the scope ends that.
        self.call: Ending | None = None
        # Whether it is a wrapped forward that this rank runs without the others.
        self.is_alone = False
        # Marks a step as code that all ranks run alike. It excludes the step's hooks and closure.
        self.section: Section | None = None
        self.outer, _stack.top = _stack.top, self

    @property
    def module(self) -> object:
        return self.owner


class _Stack(threading.local):
    top: Scope | None = None


_stack = _Stack()


def is_computing() -> bool:
    if (scope := innermost()) is not None:
        computes = not scope.is_editing
    elif internals.in_backward():
        computes = not internals.is_accumulating_gradient()
    else:
        computes = internals.in_custom_forward()
    return computes and not signals.in_handler()


def is_idle() -> bool:
    """Whether no module's call and no backward is under way, not even around a step."""
    scope = _stack.top
    while scope is not None and scope.is_editing:
        scope = scope.outer
    return scope is None and not internals.in_backward()


def is_editing() -> bool:
    return (scope := innermost()) is not None and scope.is_editing


def is_in_call_of(module: object) -> bool:
    return any(scope.module is module for scope in outwards())


def outwards() -> Iterator[Scope]:
    scope = innermost()
    while scope is not None:
        yield scope
        scope = scope.outer


def innermost() -> Scope | None:
    """Return the current scope. A scope does not extend into a backward that it has started."""
    recover()
    scope = _stack.top
    return scope if scope is not None and scope.backward == internals.backward_id() else None


def recover() -> None:
    """Leave the scopes whose calls have ended without a hook."""
    while (scope := _stack.top) and scope.frame and not callsite.is_running(scope.frame):
        _pop()


def leave(owner: object) -> None:
    """Leave the innermost scope, if it is that of `owner`."""
    if (scope := _stack.top) is not None and scope.owner is not owner:
        recover()
    if (scope := _stack.top) is not None and scope.owner is owner:
        _pop()


@contextlib.contextmanager
def entered(owner: object, *, is_editing: bool = False) -> Iterator[None]:
    Scope(owner, None, is_editing)
    try:
        yield
    finally:
        leave(owner)


def editing() -> contextlib.AbstractContextManager[None]:
    return entered(object(), is_editing=True)


@process.changes_torch
def install_hooks() -> list[process.Undo]:
    """Install global module and optimizer hooks, since any module may get a sharded tensor."""
    handles = [
        module_hooks.register_module_forward_pre_hook(_enter_module),
        module_hooks.register_module_forward_hook(_leave_call, always_call=True),
        optimizer_hooks.register_optimizer_step_pre_hook(_enter_step),
        optimizer_hooks.register_optimizer_step_post_hook(_leave_step),
    ]
    silence_warning_of_global_hooks()
    return [handle.remove for handle in handles]


def silence_warning_of_global_hooks() -> None:
    """Torch warns that global hooks also run for the compiled wrapper. That does ours no harm."""
    warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global")


def _enter_module(module: torch.nn.Module, args: object) -> None:
    if not torch.compiler.is_compiling():
        if (top := _stack.top) is not None:
            if id(module) in top.covers and top.backward == internals.backward_id():
                return
            recover()
        # A module with no parameters, such as a loss, is treated as a function and gets no scope.
        elif process.end_if_over() or not _has_parameters(module):
            return
        Traffic.has_computed = True
        Scope(module, callsite.frame(internals.MODULE_HOOK_DEPTH))
    # Under `block.compile()` this hook is compiled apart from forward. Gathers then stay out of
    # forward's graph too, so there is nothing to refuse.
    elif internals.compiles_one_graph(unless_of="_enter_module"):
        refusals.require_no_shards_in_graph(module)


def _has_parameters(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _enter_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    if not torch.compiler.is_compiling():
        recover()
        refusals.refuse_zero_redundancy(optimizer)
        Scope(optimizer, callsite.frame(1), is_editing=True)
        # The script's hooks may run code on one rank only, so the section that all ranks must run
        # alike begins after its pre-hooks, and ends before its post-hooks.
        before, after = internals.step_hooks(optimizer)
        before[_HOOK_KEY], after[_HOOK_KEY] = _begin_section, _end_section
        before.move_to_end(_HOOK_KEY)
        after.move_to_end(_HOOK_KEY, last=False)


def _begin_section(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or (step := _stack.top) is None or step.owner is not optimizer:
        return None
    step.section = Section(optimizer, step.frame)
    make = local_steps.get(type(optimizer)) if args[0] is optimizer and is_idle() else None
    local = None if make is None else make(optimizer)
    if local is not None:
        args = local.proxy, *args[1:]
    if not callable(closure := args[1] if args[1:] else kwargs.get("closure")):
        if local is not None:
            local.prepare()
        return args, kwargs

    @functools.wraps(closure)
    def outside_section(*given: Any, **options: Any) -> Any:
        _close_section(step)
        try:
            loss = closure(*given, **options)
        finally:
            recover()
            step.section = Section(optimizer, step.frame) if step.frame else None
        if local is not None:
            local.prepare()
        return loss

    return (
        ((args[0], outside_section, *args[2:]), kwargs)
        if args[1:]
        else (args, kwargs | {"closure": outside_section})
    )


def _end_section(optimizer: object, args: object, kwargs: object) -> None:
    if not torch.compiler.is_compiling():
        recover()
        if (step := _stack.top) is not None and step.owner is optimizer:
            _close_section(step)


def _close_section(step: Scope) -> None:
    if step.section is not None:
        step.section.close()


def _leave_call(owner: object, args: object, result: object) -> None:
    if not torch.compiler.is_compiling() and (top := _stack.top) and id(owner) not in top.covers:
        leave(owner)


def _leave_step(optimizer: object, args: object, kwargs: object) -> None:
    if not torch.compiler.is_compiling():
        leave(optimizer)
        Traffic.note_step()


def _pop() -> None:
    scope: Any = _stack.top
    _stack.top, scope.frame = scope.outer, None
    if scope.section is not None:
        scope.section.abandon()  # does nothing if the step returned and so closed it
    if scope.call is not None:
        scope.call.end()
