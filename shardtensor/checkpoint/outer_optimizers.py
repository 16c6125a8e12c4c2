"""Optimizers that wrap another, such as Lookahead, whose state dicts have forms of their own."""

from typing import Any

from torch.optim import Optimizer

from shardtensor import internals

# `state_dict` lifts the inner optimizer's state dict to the top level. This key holds the outer
# optimizers' entries that were around it, so that `load_state_dict` can nest it again.
_AROUND = "shardtensor_around"


def innermost(optimizer: Optimizer) -> Optimizer:
    """The wrapped optimizer. Only it takes hooks: wrappers may skip `Optimizer.__init__`."""
    inner = _inner(optimizer)
    return optimizer if inner is None else innermost(inner)


def state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's state dict, rearranged to have `state` and `param_groups` at the top."""
    return _inside_out(_own_state_dict(optimizer))


def load_state_dict(optimizer: Optimizer, usual: dict[str, Any]) -> None:
    """Load what `state_dict` above has returned."""
    nested = dict(usual)
    for key, rest in nested.pop(_AROUND, ()):
        nested = {**rest, key: nested}
    _load_own(optimizer, nested)


def _inside_out(nested: dict[str, Any]) -> dict[str, Any]:
    if "param_groups" in nested:
        return {"state": {}, **nested}
    for key, value in nested.items():
        if isinstance(value, dict) and (usual := _inside_out(value)):
            rest = {other: inner for other, inner in nested.items() if other != key}
            return {**usual, _AROUND: [*usual.get(_AROUND, ()), [key, rest]]}
    return {}


def _inner(optimizer: Optimizer) -> Optimizer | None:
    held = (value for value in vars(optimizer).values() if isinstance(value, Optimizer))
    return None if internals.takes_hooks(optimizer) else next(held, None)


def _lacks_state_dict(optimizer: Optimizer) -> bool:
    """Whether this wrapper inherits a `state_dict()` that fails without `Optimizer.__init__`."""
    return type(optimizer).state_dict is Optimizer.state_dict and _inner(optimizer) is not None


def _own_state_dict(optimizer: Any) -> dict[str, Any]:
    if not _lacks_state_dict(optimizer):
        return optimizer.state_dict()
    inner: Any = _inner(optimizer)
    state = getattr(optimizer, "state", {})
    own = {} if state is inner.state else state
    return {
        "inner": _own_state_dict(inner),
        "states": {at: own[p] for at, p in enumerate(_parameters(optimizer)) if p in own},
        "numbers": {k: v for k, v in vars(optimizer).items() if type(v) in (int, float)},
    }


def _load_own(optimizer: Any, saved: dict[str, Any]) -> None:
    if not _lacks_state_dict(optimizer):
        optimizer.load_state_dict(saved)
        return
    inner: Any = _inner(optimizer)
    shared = [n for n in ("state", "param_groups") if vars(optimizer).get(n) is getattr(inner, n)]
    _load_own(inner, saved["inner"])  # this replaces `state` and `param_groups`
    vars(optimizer).update(saved["numbers"], **{name: getattr(inner, name) for name in shared})
    parameters = _parameters(optimizer)
    for at, state in saved["states"].items():
        optimizer.state[parameters[at]] = state


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
