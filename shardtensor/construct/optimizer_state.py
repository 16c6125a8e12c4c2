"""Keeping an optimizer's state sharded like its parameters, however it gets there.

State that is made with `zeros_like(parameter)` is sharded without help. This file handles state
that is loaded, that is made from a shape, or that existed before the parameters were sharded. An
optimizer whose state is watched in this way is "followed".
"""

import collections
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_hooks

from shardtensor import internals
from shardtensor.comm import process
from shardtensor.construct import adopt, deferral, live_objects
from shardtensor.construct.placements import part_of
from shardtensor.tensor.assign import turn_sharded
from shardtensor.tensor.deferred_storage import is_deferred
from shardtensor.tensor.sharded_tensor import ShardedTensor

# For each followed optimizer, the `id` and the length of its `state` when it was last checked.
_seen: "weakref.WeakKeyDictionary[Optimizer, tuple[int, int]]" = weakref.WeakKeyDictionary()
# The followed optimizers that take no hooks. A wrapper such as Lookahead may skip `__init__`.
_without_hooks = process.owned(weakref.WeakSet[Optimizer]())


def follow(optimizer: Optimizer) -> None:
    _follow_steps()
    if optimizer in _seen or getattr(optimizer, "_places_its_own_state", False):
        return
    _note_state(optimizer)
    if internals.takes_hooks(optimizer):
        optimizer.register_load_state_dict_pre_hook(_before_loading)
    else:
        _without_hooks.add(optimizer)


def follow_all() -> None:
    """Follow all existing optimizers of sharded parameters. All ranks call this after sharding."""
    _follow_steps()
    for optimizer in filter(_has_shards, all_optimizers()):
        follow(optimizer)
        if optimizer in _seen:
            _shard_loaded(optimizer)


def shard_state_of_hookless() -> None:
    for optimizer in sorted(_without_hooks, key=_order) if _without_hooks else ():
        _shard_loaded(optimizer)


def all_optimizers() -> list[Optimizer]:
    found = live_objects.of_class(Optimizer)
    return sorted((o for o in found if isinstance(vars(o).get("state"), dict)), key=_order)


def are_any_followed() -> bool:
    return bool(_seen)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def _has_shards(optimizer: Optimizer) -> bool:
    return any(isinstance(parameter, ShardedTensor) for parameter in _parameters(optimizer))


def _order(optimizer: Optimizer) -> tuple[str, int]:
    """A sort key that is the same on all ranks, so that they shard states in the same order."""
    parameters = (p for p in _parameters(optimizer) if isinstance(p, ShardedTensor))
    return type(optimizer).__qualname__, next((p._store.digest.lineage for p in parameters), 0)


def _is_whole_state(value: Any, parameter: Any) -> bool:
    is_whole = (type(value) is Tensor and value.layout is torch.strided) or is_deferred(value)
    return is_whole and value.dim() > 0 and value.shape == parameter.shape


def _placed(state: Any, parameter: Any) -> Any:
    """Replacements for a state's whole tensors, laid out like the parameter. Nothing is sent."""
    if not isinstance(state, dict):
        return {}
    whole = {key: value for key, value in state.items() if _is_whole_state(value, parameter)}
    if isinstance(parameter, ShardedTensor):
        return {key: part_of(value, like=parameter) for key, value in whole.items()}
    on_host = {key: t for key, t in whole.items() if type(t) is Tensor and t.is_cpu}
    is_moved = is_deferred(parameter) and not parameter.is_cpu
    return {key: deferral.deferred_copy(t, parameter) for key, t in on_host.items() if is_moved}


def _before_loading(optimizer: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
    """Shard the state to be loaded, before torch moves each whole tensor to the device."""
    numbers = [number for group in given["param_groups"] for number in group["params"]]
    state = dict(given["state"])
    for number, parameter in zip(numbers, _parameters(optimizer), strict=False):
        if placed := _placed(state.get(number), parameter):
            state[number] = {**state[number], **placed}
    return {**given, "state": state}


def _shard_loaded(optimizer: Optimizer) -> None:
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, ShardedTensor) and (placed := _placed(state, parameter)):
            state.update(placed)


def _shard_made(parameter: Any, state: Any) -> None:
    """Shard state that a step has made. It is done in place, as the step may hold the tensors."""
    is_wanted = isinstance(parameter, ShardedTensor) and isinstance(state, dict)
    for value in state.values() if is_wanted else ():
        is_plain = type(value) is Tensor and _is_whole_state(value, parameter)
        if is_plain and not (value.requires_grad or adopt.has_plain_alias([value])):
            part: Any = part_of(value.detach(), like=parameter)
            turn_sharded(value, part._store, part._window)


class _NewState:
    """The `default_factory` of `optimizer.state`, which shards the previous parameter's state.

    A step that asks for a new parameter's state has finished making the last one's. So only one
    parameter's state is whole at a time.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)

    def __call__(self) -> dict[str, Any]:
        if (optimizer := self._optimizer()) is not None and optimizer.state:
            _shard_made(*next(reversed(optimizer.state.items())))
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type, ({},)  # unpickles as `dict`


def _note_state(optimizer: Optimizer) -> None:
    state = optimizer.state
    _seen[optimizer] = id(state), len(state)
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    if type(state) is collections.defaultdict and state.default_factory is dict and not is_torchs:
        state.default_factory = _NewState(optimizer)


@process.changes_torch
def _follow_steps() -> list[process.Undo]:
    return [
        optimizer_hooks.register_optimizer_step_pre_hook(_around_step).remove,
        optimizer_hooks.register_optimizer_step_post_hook(_around_step).remove,
    ]


def _around_step(optimizer: Optimizer, *_: object) -> None:
    """Follow optimizers that are new, as unpickled ones are, and shard state that has appeared."""
    if torch.compiler.is_compiling():
        return
    seen, state = _seen.get(optimizer), optimizer.state
    if seen is None and _has_shards(optimizer):
        follow(optimizer)
    if seen != (id(state), len(state)) and optimizer in _seen:
        if seen is None or seen[0] != id(state):
            _shard_loaded(optimizer)
        else:
            for parameter, own in state.items():
                _shard_made(parameter, own)
        _note_state(optimizer)
