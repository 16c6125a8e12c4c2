"""Optimizers' state by parameter name, as `get_optimizer_state_dict` lays it out."""

import copy
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from shardtensor.checkpoint import outer_optimizers, together, values
from shardtensor.checkpoint.fetching import TemplateFor
from shardtensor.checkpoint.names import parameter_names
from shardtensor.checkpoint.reader import Saved
from shardtensor.construct.placements import is_distributed, mesh_of
from shardtensor.errors import CheckpointError
from shardtensor.optim.owned.optimizer import WholeTensorOptimizer

Group = dict[str, Any]

_PARAMETER_KEYS = ("params", "param_names")


class Named(NamedTuple):
    """An optimizer with the fully qualified names (fqns) of its parameters."""

    optimizer: Optimizer
    # By name, in the order in which the optimizer's state dict numbers them.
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
    """The state by parameter name, the groups, and any other entries by optimizer position."""
    states, groups, others = {}, [], {}
    for position, (optimizer, _, names) in enumerate(named):
        if not (rest := outer_optimizers.state_dict(optimizer)):
            raise CheckpointError(
                f"the state dict of {type(optimizer).__name__} has no param_groups, by which its "
                "state could be named. Pass the optimizer inside it, and the rest as `extra`."
            )
        numbered = rest["state"] = dict(rest["state"])
        for group, fqns in zip(rest.pop("param_groups"), names, strict=True):
            for number, fqn in dict(zip(group["params"], fqns, strict=True)).items():
                states[fqn] = numbered.pop(number, {})
            for key, setting in _settings(group).items():
                values.pack(setting, f"the optimizer's {key}")  # raises if it cannot be saved
            groups.append({**group, **{key: fqns for key in _PARAMETER_KEYS if key in group}})
        if rest != {"state": {}}:
            others[str(position)] = rest
    return states, groups, others


def groups_of_all_ranks(groups: list[Group]) -> list[Group]:
    """The parameter groups of all ranks, with `{}` for those that this rank has no part of.

    Each pipeline stage has only some of a group's parameters. So groups with the same position and
    settings on different ranks are merged into one.
    """
    own = {
        (position, values.fingerprint(_settings(group))): dict.fromkeys(group["params"])
        for position, group in enumerate(groups)
    }
    fqns = together.merge("compare the optimizers", own, together.unions)
    settings = dict(zip(own, groups, strict=True))
    hashes: dict[str, int] = {}
    for (_, hashed), names in fqns.items():
        for fqn in (fqn for fqn in names if hashes.setdefault(fqn, hashed) != hashed):
            raise CheckpointError(
                f"The ranks' optimizers have different settings for {fqn}, and a checkpoint "
                "has one set for a name, so nothing was saved. Use the same settings on all ranks, "
                "or different names."
            )
    return [
        {**settings[at], **{k: list(fqns[at]) for k in _PARAMETER_KEYS if k in settings[at]}}
        if at in settings
        else {}
        for at in sorted(fqns, key=lambda at: at[0])
    ]


def _settings(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in _PARAMETER_KEYS}


def match_groups(named: Named, saved: list[Group], strict: bool) -> list[Group]:
    """The saved settings for each of an optimizer's groups.

    Groups are matched by their parameters. Groups with equal settings may have been split or merged
    since the save.
    """
    optimizer, matched = named.optimizer, []
    saved_group_of: dict[str, int] = {}
    for at, group in reversed(list(enumerate(saved))):
        saved_group_of.update(dict.fromkeys(group.get("params", ()), at))
    # For each saved group, a hash of the settings of the first current group that matches it.
    first_match: dict[int, int] = {}
    for position, (own, names) in enumerate(zip(optimizer.param_groups, named.groups, strict=True)):
        found = {saved_group_of[fqn]: fqn for fqn in names if fqn in saved_group_of}
        differ = len({values.fingerprint(_settings(saved[at])) for at in found}) > 1
        hashed = values.fingerprint(_settings(own))
        if differ or (strict and {first_match.setdefault(at, hashed) for at in found} - {hashed}):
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


def state_templates(named: Named, saved: Saved) -> dict[str, TemplateFor]:
    """By parameter name, the templates that say how to shard its state tensors as they are read."""
    inner = outer_optimizers.innermost(named.optimizer)
    owners = inner._owners() if isinstance(inner, WholeTensorOptimizer) else {}

    def like(parameter: Tensor, key: str) -> Tensor | None:
        if parameter in owners and (entry := saved.tensor(key)) and entry.size:
            return owners[parameter].empty(entry.size, entry.properties.dtype)
        return None if key.endswith(".step") else parameter

    return {fqn: functools.partial(like, p) for fqn, p in named.parameters.items()}


def outer_state_template(named: Named, saved: Saved) -> TemplateFor | None:
    """The templates for the extra state of an optimizer that wraps another, such as Lookahead.

    That state has keys of its own, so a tensor is matched to a parameter by its shape.
    """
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
    """Load state by parameter name. For the parameters in `exact`, it is not cast."""
    optimizer, rest = named.optimizer, rest or {"state": {}}
    # Number the parameters here: `optimizer.state_dict()` runs hooks that may fail without state.
    numbers = {fqn: number for number, fqn in enumerate(named.parameters)}
    state_dict = {
        **rest,
        "state": {**rest["state"], **{n: states[f] for f, n in numbers.items() if states.get(f)}},
        "param_groups": [
            {**own, **copy.deepcopy(theirs), "params": [numbers[fqn] for fqn in names]}
            for own, theirs, names in zip(optimizer.param_groups, groups, named.groups, strict=True)
        ],
    }
    # Torch's `load_state_dict` casts state to the parameter's dtype, and garbles strings and
    # arrays. So one hook notes such values before it runs, and another puts them back.
    originals: list[tuple[Tensor, Any, Any]] = []

    def set_aside(_: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
        passed = dict(given["state"])
        for fqn, parameter in named.parameters.items():
            if isinstance(state := passed.get(numbers[fqn]), dict):
                state = passed[numbers[fqn]] = dict(state)
                for key, value in state.items():
                    if _would_change(key, value, parameter, fqn in exact):
                        originals.append((parameter, key, value))
                    if any(map(_is_garbled, values.leaves(value))):
                        state[key] = None
        return {**given, "state": passed}

    def put_back(_: Optimizer) -> None:
        for parameter, key, value in originals:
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
