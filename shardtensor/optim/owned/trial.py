"""Trying an optimizer class on tiny tensors, to see that it treats each of them separately.

`WholeTensorOptimizer` makes one instance of the class for each tensor, on the rank that owns it;
see [Note: owners] in __init__.py. Instances that are used in that way must give, bit for bit, what
one joint instance for all the tensors gives.
"""

import copy
import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardtensor import internals
from shardtensor.construct import adopt
from shardtensor.errors import UnsupportedError
from shardtensor.layout import Window
from shardtensor.optim.owned.instance import (
    Group,
    Instance,
    Make,
    State,
    blank,
    entry,
    names_in,
    settings_of,
)
from shardtensor.optim.owned.state import pack
from shardtensor.tensor.base import Sharded

# Enough for a class that only warms up in its first steps, or that acts every sixth, as Lookahead.
_STEPS = 7
_COUPLED = "makes a tensor's update depend on other tensors, or on what its constructor has read"


class _Refusal(Exception):
    """Its message says what the class does that one instance for each tensor cannot reproduce."""


def miniature(make: Make, given: list[Group], groups: list[Group]) -> Optimizer:
    """An instance for tiny tensors, which checks the `given` settings and fills in the others."""
    with internals.outside_user_modes():
        return make(list(map(_tiny_group, given, groups)))


def refusal(name: str, reason: object) -> UnsupportedError:
    return UnsupportedError(
        f"WholeTensorOptimizer cannot run {name}, which {reason}. Each tensor is stepped apart "
        f"from the others, on one rank. Use {name} itself on the sharded parameters, or turn off "
        "the option that does this, such as clipping by a global norm."
    )


def check(make: Make, name: str, given: list[Group], groups: list[Group], is_late: bool) -> bool:
    """Raise if separate instances change the result. Return whether the class writes to gradients.

    `is_late` says that some instances will be made after others have stepped, so that is tried too.
    """
    kinds = {}
    for settings, group in zip(given, groups, strict=True):
        switches = {k: bool(v) if isinstance(v, float) else v for k, v in settings.items()}
        if group["params"]:
            kinds[repr(switches), tuple(_samples(group))] = settings, group
    if not (pairs := list(kinds.values())):
        return False
    try:
        with internals.outside_user_modes(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trial = _Trial(make, pairs)
            for number in range(_STEPS):
                if is_late and number == 2:
                    trial.add_group(*pairs[-1])
                trial.step(number)
            if trial.replaces_memory and _share_memory(groups):
                raise _Refusal("assigns `.data`, and so would part parameters that share memory")
            return trial.writes_gradients
    except _Refusal as reason:
        raise refusal(name, reason) from None
    except Exception as error:
        raise refusal(name, f"fails in a trial on tiny tensors ({error!r})") from error


class _Watch(internals.DispatchMode):
    """Refuses collectives, and random draws from the default generator."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in op.namespace:
            raise _Refusal("communicates between the ranks itself")
        if torch.Tag.nondeterministic_seeded in op.tags and kwargs.get("generator") is None:
            raise _Refusal("draws random numbers from a generator that all tensors share")
        return op(*args, **kwargs)


class _Twin:
    """A tiny parameter of the joint instance, and a copy of it that has an instance of its own."""

    def __init__(self, make: Make, given: Group, parameter: Tensor, name: str | None) -> None:
        self.parameter, self.weights = parameter, parameter.detach().clone()
        self.instance = Instance(make, given, blank(parameter, Window.of(parameter)), name)
        self.instance.drop_values()
        self.state: State = {}
        self.has_other_memory = False
        self.gradient = self.original_gradient = parameter.grad

    def give(self, gradient: Tensor | None) -> None:
        self.original_gradient = gradient
        self.gradient, self.parameter.grad = copy.deepcopy(gradient), copy.deepcopy(gradient)

    def step(self, settings: Group) -> Group:
        if self.gradient is None:
            changes, state = self.instance.step(settings, self.state)
        else:
            given = self.weights.clone()
            self.weights, changes, state = self.instance.step_on(
                given, self.gradient, settings, self.state
            )
            self.has_other_memory |= self.weights.untyped_storage() is not given.untyped_storage()
        self.state = pack(state).unpack()
        return changes


class _Trial:
    def __init__(self, make: Make, pairs: list[tuple[Group, Group]]) -> None:
        self._make, self._generator = make, torch.Generator().manual_seed(0)
        self._joint = make([_tiny_group(*pair) for pair in pairs])
        if len(self._joint.param_groups) != len(pairs):
            raise _Refusal("rearranges its parameter groups")
        # For each group of the joint instance: the settings that its twins share, and the twins.
        self._apart: list[tuple[Group, list[_Twin]]] = []
        self.writes_gradients = self.replaces_memory = False
        for given, _ in pairs:
            self._add_twins(given)

    def add_group(self, given: Group, group: Group) -> None:
        self._joint.add_param_group(_tiny_group(given, group))
        self._add_twins(given)

    def step(self, number: int) -> None:
        joint, everyone = self._joint, [twin for _, twins in self._apart for twin in twins]
        for position, twin in enumerate(everyone):
            # Use norms on both sides of any clipping threshold, and one step in which some
            # gradients are None.
            is_idle, scale = number == 3 and position % 2, 10.0 ** ((position + number) % 4 - 2)
            twin.give(None if is_idle else self._noise(twin.parameter, scale))
        with _Watch():
            joint.step()
        for settings, twins in reversed(self._apart):  # the result must not depend on the order
            for changes in [twin.step(settings) for twin in reversed(twins)]:
                settings.update(changes)

        for twin in everyone:
            parameter, state = twin.parameter, joint.state.get(twin.parameter, {})
            want = parameter.detach(), parameter.grad, state
            if not _are_same(want, (twin.weights, twin.gradient, twin.state)):
                raise _Refusal(_COUPLED)
            self.writes_gradients |= not _are_same(twin.original_gradient, twin.gradient)
            self.replaces_memory |= twin.has_other_memory
        if not _are_same([*map(settings_of, joint.param_groups)], [s for s, _ in self._apart]):
            raise _Refusal("keeps values from several tensors in its parameter groups")
        saved = joint.state_dict()
        if set(saved) != {"state", "param_groups"} or {*map(type, saved["state"])} - {int}:
            raise _Refusal("has state that belongs to no one parameter")

    def _add_twins(self, given: Group) -> None:
        group = self._joint.param_groups[len(self._apart)]
        if group.get("lr") == 0:  # as before a warm-up; it would hide any difference
            group["lr"] = 0.01
        twins = []
        for parameter, name in zip(group["params"], names_in(group), strict=True):
            parameter.copy_(self._noise(parameter, 0.01))
            twins.append(_Twin(self._make, given, parameter, name))
        self._apart.append((copy.deepcopy(settings_of(group)), twins))

    def _noise(self, like: Tensor, scale: float) -> Tensor:
        return (torch.randn(like.shape, generator=self._generator, device="cpu") * scale).to(like)


def _share_memory(groups: list[Group]) -> bool:
    parameters = (p for group in groups for p in group["params"])
    on_one = adopt.by_memory(p for p in parameters if isinstance(p, Sharded) or adopt.can_adopt(p))
    return any(len(adopt.split_ties(sharers) or ()) < len(sharers) for sharers in on_one)


def _samples(group: Group) -> dict[Any, tuple[Tensor, str | None]]:
    """One parameter of each kind in a group, with its name."""
    named = zip(group["params"], names_in(group), strict=True)
    return {(len(p.shape), p.dtype, p.device): (p, name) for p, name in named}


def _tiny_group(given: Group, group: Group) -> Group:
    """Two tensors of each kind. Their shapes differ, since a class may stack equal ones."""
    entries = []
    for (dims, dtype, _), (like, name) in _samples(group).items():
        for rows in (4, 8):
            window = Window.row_major((rows, 6, *[2] * dims)[:dims], dtype)
            # Zeros here and NaN in the twins' instances expose a constructor that reads the
            # weights.
            entries.append(entry(blank(like, window).zero_(), name))
    return {**copy.deepcopy(given), "params": entries}


def _are_same(first: Any, second: Any) -> bool:
    # A pickle depends on which equal strings are one object. A round trip makes that the same in
    # both.
    one, other = (pack(pack(value).unpack()) for value in (first, second))
    return one.outline == other.outline and all(
        torch.equal(a, b) or torch.equal(a.nan_to_num(math.pi), b.nan_to_num(math.pi))
        for a, b in zip(one.tensors, other.tensors, strict=True)
    )
