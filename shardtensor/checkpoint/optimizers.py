"""Optimizers' state by parameter name, as `get_optimizer_state_dict` lays it out."""

import copy
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from shardtensor.checkpoint import outer_optimizers, together, values
from shardtensor.checkpoint.fetching import Likeness
from shardtensor.checkpoint.names import parameter_names
from shardtensor.checkpoint.reader import Saved
from shardtensor.construct.placements import is_distributed, mesh_of
from shardtensor.errors import CheckpointError
from shardtensor.optim.owned.optimizer import WholeTensorOptimizer

Group = dict[str, Any]

_MEMBERS = ("params", "param_names")


class Named(NamedTuple):
    optimizer: Optimizer
    # In the order in which its state dict numbers them.
    parameters: dict[str, Tensor]
    groups: list[list[str]]


def name(stages: list[nn.Module], optimizers: list[Optimizer]) -> list[Named]:
    names, named = parameter_names(stages), []
    seen: set[str] = set()
    for optimizer in optimizers:
        listed = [p for group in optimizer.param_groups for p in group["params"]]
        if not all(id(parameter) in names for parameter in listed):
            raise CheckpointError(
                "the optimizer has a parameter that is not in the model, and so has no name. Pass "
                "a module that holds them all, such as an nn.ModuleDict."
            )
        parameters = {names[id(parameter)]: parameter for parameter in listed}
        for shared in seen & parameters.keys():
            raise CheckpointError(
                f"{shared} is in two optimizers, and a checkpoint has one state for it. Save each "
                "optimizer to a folder of its own."
            )
        seen |= parameters.keys()
        groups = [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]
        named.append(Named(optimizer, parameters, groups))
    return named


def state_of(named: list[Named]) -> tuple[dict[str, Any], list[Group], dict[str, Any]]:
    """Each parameter's state, the groups, and whatever else an optimizer keeps, by its position."""
    states, groups, others = {}, [], {}
    for position, (optimizer, _, names) in enumerate(named):
        if not (rest := outer_optimizers.state_dict(optimizer)):
            raise CheckpointError(
                f"the state dict of {type(optimizer).__name__} has no param_groups, by which its "
                "state could be named. Pass the optimizer inside it, and the rest as `extra`."
            )
        numbered = rest["state"] = dict(rest["state"])
        for group, members in zip(rest.pop("param_groups"), names, strict=True):
            for number, member in dict(zip(group["params"], members, strict=True)).items():
                states[member] = numbered.pop(number, {})
            for key, setting in _settings(group).items():
                values.pack(setting, f"the optimizer's {key}")  # before they are compared
            groups.append({**group, **{key: members for key in _MEMBERS if key in group}})
        if rest != {"state": {}}:
            others[str(position)] = rest
    return states, groups, others


def groups_of_all_ranks(groups: list[Group]) -> list[Group]:
    """Pipeline stages each have a part of a group: one with the same position and settings."""
    own = {
        (position, values.fingerprint(_settings(group))): dict.fromkeys(group["params"])
        for position, group in enumerate(groups)
    }
    members = together.merge("compare the optimizers", own, together.unions)
    settings = dict(zip(own, groups, strict=True))
    marks: dict[str, int] = {}
    for (_, mark), names in members.items():
        for member in (member for member in names if marks.setdefault(member, mark) != mark):
            raise CheckpointError(
                f"The ranks' optimizers have different settings for {member}, and a checkpoint "
                "has one set for a name, so nothing was saved. Use the same settings on all ranks, "
                "or different names."
            )
    # A rank writes the groups that it has a part of.
    return [
        {**settings[at], **{k: list(members[at]) for k in _MEMBERS if k in settings[at]}}
        if at in settings
        else {}
        for at in sorted(members, key=lambda at: at[0])
    ]


def _settings(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in _MEMBERS}


def match_groups(named: Named, saved: list[Group], strict: bool) -> list[Group]:
    """The saved settings for each of an optimizer's groups.

    Groups pair by their parameters, and those with equal settings may be split or joined.
    """
    optimizer, matched = named.optimizer, []
    homes: dict[str, int] = {}
    for at, group in reversed(list(enumerate(saved))):
        homes.update(dict.fromkeys(group.get("params", ()), at))
    # The settings of the first own group that each saved one is for.
    takers: dict[int, int] = {}
    for position, (own, names) in enumerate(zip(optimizer.param_groups, named.groups, strict=True)):
        found = {homes[member]: member for member in names if member in homes}
        differ = len({values.fingerprint(_settings(saved[at])) for at in found}) > 1
        mark = values.fingerprint(_settings(own))
        if differ or (strict and {takers.setdefault(at, mark) for at in found} - {mark}):
            raise CheckpointError(
                f"{list(found.values())[-1]} shares its parameter group with other parameters than "
                "in the checkpoint. Make the optimizer as it was saved."
            )
        if not names and position < len(saved) and not saved[position].get("params"):
            found = {position: ""}
        theirs = _settings(saved[min(found)]) if found else _settings(own)
        defaults = outer_optimizers.innermost(optimizer).defaults
        absent = set(defaults) - set(theirs)
        if len(absent) > len(defaults) // 3 or ("betas" in theirs) != ("betas" in own):
            raise CheckpointError(
                f"it was saved with another kind of optimizer than {type(optimizer).__name__}. "
                "Use that kind."
            )
        for key, value in theirs.items():
            if isinstance(value, Tensor) and isinstance(own.get(key), Tensor):
                theirs[key] = value.to(own[key].device)
        matched.append(theirs)
    return matched


def likenesses(named: Named, saved: Saved) -> dict[str, Likeness]:
    """For each parameter, how to lay out the tensors of its state as they are read."""
    inner = outer_optimizers.innermost(named.optimizer)
    owners = inner._owners() if isinstance(inner, WholeTensorOptimizer) else {}

    def like(parameter: Tensor, key: str) -> Tensor | None:
        if parameter in owners and (entry := saved.tensor(key)) and entry.size:
            return owners[parameter].empty(entry.size, entry.properties.dtype)
        return None if key.endswith(".step") else parameter

    return {member: functools.partial(like, p) for member, p in named.parameters.items()}


def likeness_of_rest(named: Named, saved: Saved) -> Likeness | None:
    """An outer optimizer keeps its state under keys of its own, so only shapes tell whose it is."""
    if outer_optimizers.innermost(named.optimizer) is named.optimizer:
        return None
    by_shape: dict[Any, Tensor | None] = {}
    for parameter in named.parameters.values():
        other = by_shape.setdefault(parameter.shape, parameter)
        if other is not None and (mesh_of(other), other.device) != (
            mesh_of(parameter),
            parameter.device,
        ):
            by_shape[parameter.shape] = None
    return lambda key: by_shape.get(entry.size) if (entry := saved.tensor(key)) else None


def fill(
    named: Named, states: dict[str, Any], groups: list[Group], rest: Any, exact: set[str]
) -> None:
    """Load state by name. For the parameters in `exact`, it keeps the dtypes that it has."""
    optimizer, rest = named.optimizer, rest or {"state": {}}
    # Not `optimizer.state_dict()`, whose hooks may need state.
    numbers = {member: number for number, member in enumerate(named.parameters)}
    state_dict = {
        **rest,
        "state": {**rest["state"], **{n: states[m] for m, n in numbers.items() if states.get(m)}},
        "param_groups": [
            {**own, **copy.deepcopy(theirs), "params": [numbers[member] for member in names]}
            for own, theirs, names in zip(optimizer.param_groups, groups, named.groups, strict=True)
        ],
    }
    # Torch casts all state to the parameter's dtype, and garbles strings and arrays.
    kept: list[tuple[Tensor, Any, Any]] = []

    def set_aside(_: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
        passed = dict(given["state"])
        for member, parameter in named.parameters.items():
            if isinstance(state := passed.get(numbers[member]), dict):
                state = passed[numbers[member]] = dict(state)
                for key, value in state.items():
                    if _would_change(key, value, parameter, member in exact):
                        kept.append((parameter, key, value))
                    if any(map(_is_garbled, values.leaves(value))):
                        state[key] = None
        return {**given, "state": passed}

    def put_back(_: Optimizer) -> None:
        for parameter, key, value in kept:
            inner.state[parameter][key] = _on_device_of(parameter, value)

    inner = outer_optimizers.innermost(optimizer)
    with (
        inner.register_load_state_dict_pre_hook(set_aside),
        inner.register_load_state_dict_post_hook(put_back, prepend=True),
    ):
        outer_optimizers.load_state_dict(optimizer, state_dict)


def _would_change(key: Any, value: Any, parameter: Tensor, is_exact: bool) -> bool:
    if isinstance(value, Tensor):
        return is_exact and key != "step" and value.dtype != parameter.dtype
    return isinstance(value, Iterable) and (is_exact or any(map(_is_garbled, values.leaves(value))))


def _is_garbled(leaf: Any) -> bool:
    return isinstance(leaf, Iterable) and not isinstance(leaf, Tensor)


def _on_device_of(parameter: Tensor, value: Any) -> Any:
    leaves: list[Any] = []

    def add(_: object, leaf: Any) -> str:
        is_plain = isinstance(leaf, Tensor) and not is_distributed(leaf)
        leaves.append(leaf.to(parameter.device) if is_plain else leaf)
        return str(len(leaves) - 1)

    return values.restore(values.flatten(value, (), add), lambda key: leaves[int(key)])
