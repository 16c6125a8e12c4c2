"""The user's optimizer class, applied to one tensor. See [Note: owners] in __init__.py."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from shardtensor.layout import Window
from shardtensor.tensor.base import user_attributes

Group = dict[str, Any]
State = dict[Any, Any]
# Constructs the user's optimizer class, with its defaults, from a list of groups.
Make = Callable[[list[Group]], Optimizer]

_PARAMETER_KEYS = ("params", "param_names")


def settings_of(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in _PARAMETER_KEYS}


def names_in(group: Group) -> list[str | None]:
    return group.get("param_names") or [None] * len(group["params"])


def entry(parameter: Tensor, name: str | None) -> Any:
    """An element of a group's `params`: the parameter, or a pair with its name if it has one."""
    return parameter if name is None else (name, parameter)


def blank(like: Tensor, window: Window) -> Parameter:
    """A plain parameter with the attributes of `like`, filled with NaN to expose any use of it."""
    values = torch.empty_strided(window.shape, window.stride, dtype=like.dtype, device=like.device)
    is_inexact = like.dtype.is_floating_point or like.dtype.is_complex
    parameter = Parameter(values.fill_(math.nan if is_inexact else 0), like.requires_grad)
    vars(parameter).update(user_attributes(like))
    return parameter


class Instance:
    """The user's optimizer for one parameter. The caller stores its settings and its state."""

    def __init__(self, make: Make, given: Group, parameter: Tensor, name: str | None) -> None:
        self._parameter = parameter
        self._optimizer = make([{**given, "params": [entry(parameter, name)]}])

    def drop_values(self) -> None:
        """Free the memory of a parameter from `blank`, but leave it its shape."""
        values = self._parameter.data
        one = values.as_strided((min(values.numel(), 1),), (1,)).clone()
        self._parameter.data = one.as_strided(values.shape, (0,) * values.dim())

    def step_on(
        self, weights: Tensor, gradient: Tensor, settings: Group, state: State
    ) -> tuple[Tensor, Group, State]:
        """`step`, with these values put in the `blank` parameter. Also returns the new weights."""
        parameter, idle = self._parameter, self._parameter.data
        parameter.data = weights
        parameter.grad = gradient
        try:
            changes, state = self.step(settings, state)
            return parameter.data, changes, state
        finally:
            parameter.grad, parameter.data = None, idle

    def step(self, settings: Group, state: State) -> tuple[Group, State]:
        """Step once, and return the settings that the step has changed, and the new state."""
        (group,) = self._optimizer.param_groups
        parameters = {key: group[key] for key in _PARAMETER_KEYS if key in group}
        group.clear()
        group.update(settings, **parameters)
        if state:  # otherwise leave any state that the constructor has made
            self._optimizer.state[self._parameter] = state
        self._optimizer.step()
        return self._outcome(settings)

    def load(self, settings: Group, state: State) -> tuple[Group, State]:
        """Like `step`, for `load_state_dict`, in which a class may cast or convert the state."""
        groups = [{**settings, "params": [0]}]
        self._optimizer.load_state_dict(
            {"state": {0: state} if state else {}, "param_groups": groups}
        )
        return self._outcome(settings)

    def _outcome(self, before: Group) -> tuple[Group, State]:
        # Skip tensors, since comparing them would wait for the device. trial.py refuses a class
        # that changes a tensor among its settings.
        changes = {
            key: value
            for key, value in settings_of(self._optimizer.param_groups[0]).items()
            if not _has_tensor(value)
            and (key not in before or (value is not before[key] and value != before[key]))
        }
        return changes, self._optimizer.state.pop(self._parameter, {})


def _has_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or (
        type(value) in (list, tuple) and any(map(_has_tensor, value))
    )
