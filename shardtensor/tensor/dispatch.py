"""The table from operators to the rules in `rules/`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm import joined
from shardtensor.comm.reader import Reader
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.tensor import alone, building, engine, scope, undecided
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.fallback import gather_and_run
from shardtensor.tensor.operands import by_name, replace, tensors_in, written_names
from shardtensor.tensor.origin import Origin
from shardtensor.tensor.storage import Role

# A handler returns NotImplemented to pass a call on to the fallback. All ranks must decide alike.
Handler = Callable[[Op, Args, Kwargs], Any]
H = TypeVar("H", bound=Handler)


class Rule(NamedTuple):
    kind: str
    handler: Handler


_named: dict[Any, Rule] = {}
_described: list[tuple[Callable[[Op], bool], Rule]] = []


def rule(kind: str, *operators: Any, where: Callable[[Op], bool] | None = None) -> Callable[[H], H]:
    """Register a handler for these overloads or packets, and for whatever `where` accepts."""

    def register(handler: H) -> H:
        _named.update(dict.fromkeys(operators, Rule(kind, handler)))
        if where:
            _described.append((where, Rule(kind, handler)))
        return handler

    return register


@functools.cache
def rule_for(op: Op) -> Rule:
    """A rule that names the operator wins, and then splitting it up. No other two may overlap."""
    if named := _named.get(op) or _named.get(op.overloadpacket):
        return named
    matches = [found for where, found in _described if where(op)]
    (found,) = [m for m in matches if m.kind == "composite"] or matches or [_FALLBACK]
    return found


def run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    if alone.changes.depth:  # a rule is calling other operators
        return _run_or_write(op, args, kwargs)
    current, is_write = scope.innermost(), bool(written_names(op))
    if is_write and alone.own_copies:
        args, kwargs = _with_own_copies_plain(op, args, kwargs)
    is_step = current is not None and isinstance(current.owner, torch.optim.Optimizer)
    if is_step and is_write:
        _meet_before_step(current, _first_target(op, args, kwargs))  # type: ignore[arg-type]
    elif is_write and joined.tellers:
        _tell_joined_ranks(op, args, kwargs)
    for target in _targets(op, args, kwargs) if is_write and Reader.with_kept else ():
        alone.before_write(target._store)
    origin = None if is_step else _origin_for(op, args, kwargs)
    with alone.changes:
        result = _run_or_write(op, args, kwargs)
    is_new = isinstance(result, Sharded) and (is_write or result._store.origin is None)
    if origin is not None and is_new and (is_write or not origin.reads(result._store)):
        origin.give(result)
    return result


def _meet_before_step(step: scope.Scope, target: Sharded | None) -> None:
    """No rank steps while another still reads the old weights, or drops the gradients after it."""
    if target is None or target._store.is_resident or target._store.sharding.index is None:
        return
    channel = target._store.sharding.channel()
    if step.met.get(channel) == channel.meetings or channel.before_meeting or channel.is_fake:
        return
    if not internals.in_backward():
        if (tell := joined.tellers.get(channel.ranks)) is not None:
            tell(step.owner)
        alone.meet_before_step(channel)
        step.met[channel] = channel.meetings
        groups = step.owner.param_groups  # type: ignore[attr-defined]
        gradients = (internals.get_grad(p) for group in groups for p in group["params"])
        alone.keep_for_others([g._store for g in gradients if isinstance(g, Sharded)], channel)


def _with_own_copies_plain(op: Op, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Other ranks may be writing the same values from a plain tensor, after a broadcast."""
    written = {target._store for target in _targets(op, args, kwargs)}

    def plain(tensor: Sharded) -> Tensor:
        is_source = tensor._store in alone.own_copies and tensor._store not in written
        return tensor._store.view(tensor._window) if is_source and written else tensor

    return replace(Sharded, plain, args, kwargs)


def _tell_joined_ranks(op: Op, args: Args, kwargs: Kwargs) -> None:
    """See [Note: joined ranks]. A temporary is this rank's own business."""
    if (target := _first_target(op, args, kwargs)) is None or not scope.is_idle():
        return
    store = target._store
    if (tell := joined.tellers.get(store.sharding.ranks)) is not None and store.whole is None:
        is_new = store.digest.serial > store.sharding.channel().reader.serial_at_meeting
        if not (is_new and store.origin is not None):
            tell(op, *args, **kwargs)


def _first_target(op: Op, args: Args, kwargs: Kwargs) -> Sharded | None:
    first = kwargs.get("out", args[0] if args else None)
    return next(
        (t for t in (first if isinstance(first, list) else [first]) if isinstance(t, Sharded)), None
    )


def _origin_for(op: Op, args: Args, kwargs: Kwargs) -> Origin | None:
    names = written_names(op)
    if building.now.ranks or op.is_view or rule_for(op).kind not in ("local", "composite"):
        return None
    if not args or not isinstance(args[0], Tensor) or names not in ((), ("self",)):
        return None
    if torch.Tag.nondeterministic_seeded in op.tags or torch.Tag.inplace_view in op.tags:
        return None
    if names and (not isinstance(args[0], Sharded) or args[0]._store.origin is None):
        return None
    return Origin(op, args, kwargs)


def _run_or_write(op: Op, args: Args, kwargs: Kwargs) -> Any:
    if (written_names(op) or op.namespace == "c10d") and not scope.is_idle():
        targets = _targets(op, args, kwargs)
        return engine.current.write(targets, functools.partial(_run, op), args, kwargs)
    for target in _targets(op, args, kwargs) if torch.is_grad_enabled() else ():
        store = target._store
        if store.role is Role.UNDECIDED and undecided.differs_by_rank(store, args, kwargs):
            undecided.make_own(store, op)
    return _run(op, args, kwargs)


def _run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    result = rule_for(op).handler(op, args, kwargs)
    return gather_and_run(op, args, kwargs) if result is NotImplemented else result


def _targets(op: Op, args: Args, kwargs: Kwargs) -> list[Sharded]:
    if op.namespace == "c10d":  # whose schemas admit no writes
        return [t for t in tensors_in(args, kwargs) if isinstance(t, Sharded)]
    arguments = by_name(op, args, kwargs) if (names := written_names(op)) else {}
    return [t for t in tensors_in([arguments[name] for name in names]) if isinstance(t, Sharded)]


_FALLBACK = Rule("fallback", gather_and_run)
