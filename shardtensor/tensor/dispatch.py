"""Finding and running the rule for an operator. The rules are in `rules/`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from shardtensor.comm import joined
from shardtensor.comm.sections import Section
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.tensor import engine, scope
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.fallback import gather_and_run
from shardtensor.tensor.operands import by_name, tensors_in, written_names

# A handler returns NotImplemented to pass a call on to the fallback. All ranks must decide alike.
Handler = Callable[[Op, Args, Kwargs], Any]
H = TypeVar("H", bound=Handler)


class Rule(NamedTuple):
    kind: str
    handler: Handler


_named: dict[Any, Rule] = {}
_described: list[tuple[Callable[[Op], bool], Rule]] = []


def rule(kind: str, *operators: Any, where: Callable[[Op], bool] | None = None) -> Callable[[H], H]:
    """Register a handler for these operators or overloads, and for any that `where` accepts."""

    def register(handler: H) -> H:
        _named.update(dict.fromkeys(operators, Rule(kind, handler)))
        if where:
            _described.append((where, Rule(kind, handler)))
        return handler

    return register


@functools.cache
def rule_for(op: Op) -> Rule:
    """A rule that names `op` wins, then decomposition. At most one other `where` may match."""
    if named := _named.get(op) or _named.get(op.overloadpacket):
        return named
    matches = [found for where, found in _described if where(op)]
    (found,) = [m for m in matches if m.kind == "composite"] or matches or [_FALLBACK]
    return found


def run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run `op`, and report a write to the training engine or to `Join` if either must know."""
    if not (written_names(op) or op.namespace == "c10d"):
        return _run(op, args, kwargs)
    if not scope.is_idle():
        targets = _targets(op, args, kwargs)
        return engine.current.write(targets, functools.partial(_run, op), args, kwargs)
    if joined.by_ranks and written_names(op) and (targets := _targets(op, args, kwargs)):
        join = joined.by_ranks.get(targets[0]._store.sharding.ranks)
        if join is not None and join.follows_write_to(targets[0]):
            with Section():
                join.tell(op, *args, **kwargs)
                return _run(op, args, kwargs)
    return _run(op, args, kwargs)


def _run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    result = rule_for(op).handler(op, args, kwargs)
    return gather_and_run(op, args, kwargs) if result is NotImplemented else result


def _targets(op: Op, args: Args, kwargs: Kwargs) -> list[Sharded]:
    if op.namespace == "c10d":  # the schemas of collectives do not declare their writes
        return [t for t in tensors_in(args, kwargs) if isinstance(t, Sharded)]
    arguments = by_name(op, args, kwargs) if (names := written_names(op)) else {}
    return [t for t in tensors_in([arguments[name] for name in names]) if isinstance(t, Sharded)]


_FALLBACK = Rule("fallback", gather_and_run)
