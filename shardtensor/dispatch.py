"""The table from operators to rules. `ops/` fills it, and `ShardedTensor` reads it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from shardtensor.internals import Op

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# A handler returns NotImplemented to pass a call on to the fallback. All ranks must decide alike.
Handler = Callable[[Op, Args, Kwargs], Any]
H = TypeVar("H", bound=Callable[..., Any])


class Rule(NamedTuple):
    kind: str
    applies_to: Callable[[Op], bool]
    handler: Handler


class _Table(dict[Op, Rule]):
    def __missing__(self, op: Op) -> Rule:
        found = self[op] = next((rule for rule in _rules if rule.applies_to(op)), _fallback[0])
        return found


_rules: list[Rule] = []
_fallback: list[Rule] = []
table = _Table()
# Steps that `ShardedTensor` takes and `ops/` defines, by name.
steps: dict[str, Callable[..., Any]] = {}


def rule(kind: str, *operators: Any, where: Callable[[Op], bool] | None = None) -> Callable[[H], H]:
    """Register a handler for these overloads or packets, or for whatever `where` accepts.

    Operators that are named win over those that a predicate accepts.
    """

    def register(handler: H) -> H:
        if operators:
            named = frozenset(operators)
            _rules.insert(0, Rule(kind, lambda op: bool({op, op.overloadpacket} & named), handler))
        if where:
            _rules.append(Rule(kind, where, handler))
        return handler

    return register


def fallback(handler: H) -> H:
    _fallback.append(Rule("fallback", lambda op: True, handler))
    return handler


def step(function: H) -> H:
    steps[function.__name__] = function
    return function


def run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    result = table[op].handler(op, args, kwargs)
    return _fallback[0].handler(op, args, kwargs) if result is NotImplemented else result
